"""Any config that the tuner may choose maps to a legal one with the shared arithmetic."""

from dataclasses import fields

import pytest

from moetune.spec import Shape
from moetune.spec.devices import CATALOGUE
from moetune.targets.native import layer_rules as rules
from moetune.targets.native.config import GemmConfig, SchedConfig, fields_in_use
from moetune.targets.native.invariance import LayerSizes, invariant_config
from moetune.targets.native.limits import checked_layer_config
from tests.samples import H100

DTYPES = ["bf16", "fp8_block", "fp8_block64", "fp8_channel", "int4_g128", "nvfp4"]
SIZES = LayerSizes(64, 4096, 256, True)


def mapped_space(device, dtype):
    """Each searched choice of each part, at some token counts, as it runs."""
    shape = Shape(64, 2, 4096, 256, dtype)
    for tokens in (1, 16, 4096):
        default = rules.default_config(device, shape, tokens)
        for choices in rules.search_space(device, shape, tokens).values():
            for choice in choices:
                config = invariant_config(
                    default | choice, device, shape.weights, SIZES, 2 * tokens
                )
                assert invariant_config(config, device, shape.weights, SIZES, 2 * tokens) == config
                yield checked_layer_config(config, device, shape.weights)


@pytest.mark.parametrize("dtype", DTYPES)
def test_on_hopper_tiles_vary_but_no_sum_changes_its_order(dtype):
    layers = set(mapped_space(H100, dtype))
    gemms = {gemm for layer in layers for gemm in (layer.up, layer.down)}
    assert not any(gemm.direct or gemm.scatter or gemm.splits > 1 for gemm in gemms)
    assert len({gemm.block_m for gemm in gemms}) >= 3
    if dtype in ("fp8_channel", "int4_g128", "nvfp4"):
        assert all(gemm.specialized for gemm in gemms)
        assert not any(layer.sched.inline for layer in layers)


@pytest.mark.parametrize("arch", ["sm_80", "sm_100", "gfx942"])
@pytest.mark.parametrize("dtype", ["bf16", "int4_g128"])
def test_other_gpus_get_one_pair_of_tiles(arch, dtype):
    device = next(device for device in CATALOGUE if device.arch == arch)
    [(up, down, inline)] = {(x.up, x.down, x.sched.inline) for x in mapped_space(device, dtype)}
    assert not (inline or up.direct or down.direct or down.scatter)


def test_the_tile_that_replaces_a_direct_kernel_widens_with_the_batch():
    shape, sizes = Shape(256, 8, 7168, 256), LayerSizes(256, 7168, 256, True)
    direct = rules.default_config(H100, shape, 1)
    tiles = [invariant_config(direct, H100, shape.weights, sizes, n) for n in (8, 16, 128)]
    assert [tile["up_block_n"] for tile in tiles] == [32, 64, 128]


def test_a_prefill_config_is_kept_but_for_its_compact_rows():
    shape = Shape(64, 2, 4096, 256)
    config = fields_in_use(rules.default_config(H100, shape, 4096))
    assert invariant_config(config, H100, shape.weights, SIZES, 8192) == fields_in_use(
        config | {"down_compact": 0}
    )


def test_every_config_field_is_known_to_the_mapping():
    """A new field passes through it unchanged. If it changes a row's bits, handle it there."""
    assert {one.name for kind in (SchedConfig, GemmConfig) for one in fields(kind)} == {
        "block", "threads", "inline", "pin", "quantize", "block_m", "block_n", "block_k", "stages",
        "warps", "tma", "swap", "persistent", "specialized", "overlap", "splits", "scatter",
        "chain", "ragged", "compact", "prefetch", "paced", "merged", "held", "apart",
    }  # fmt: skip
