"""Tiles that a cluster of two multiprocessors shares: where they can run, and may pay."""

from functools import cache

from moetune.spec import Device
from moetune.spec.versions import installed_triton, release
from moetune.targets.native.config import CLUSTER_ROWS, GemmConfig
from moetune.weights import WeightFormat
from moetune.weights.dense import SIXTEEN_BIT

CLUSTERED = GemmConfig(CLUSTER_ROWS, 256, 64, 4, 8, tma=1, persistent=1, specialized=1, overlap=1)
_FIRST_TRITON = (3, 9)


@cache
def triton_has_clusters() -> bool:
    return release(installed_triton()) >= _FIRST_TRITON


def clustered_choices(
    device: Device, groups: int, rows: int, weights: WeightFormat
) -> list[GemmConfig]:
    """For a GEMM with no activation. The tile never shrinks, so groups must fill it."""
    fills = rows >= groups * CLUSTER_ROWS
    builds = device.capability == 90 and weights in SIXTEEN_BIT and triton_has_clusters()
    return [CLUSTERED] if fills and builds else []
