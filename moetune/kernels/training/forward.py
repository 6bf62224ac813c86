"""The layer's forward pass in training: that of inference, but it keeps the pre-activation."""

from dataclasses import replace
from functools import lru_cache, partial

from torch import Tensor

from moetune.kernels import checks
from moetune.kernels.call import LayerCall
from moetune.kernels.layer import plan_call
from moetune.kernels.layer_steps import run_plan
from moetune.kernels.training.activation import launch_up_keeping
from moetune.spec import Config, Device
from moetune.targets.native.config import flatten
from moetune.targets.native.defaults import default_gemm
from moetune.weights import WeightFormat


def forward(call: LayerCall, config: Config) -> tuple[Tensor, Tensor]:
    """The result, and the pre-activation: a row for each route, in the order of a stable sort.

    The rows past those of this rank's routes are left unwritten.
    """
    routes, (experts, up_width, width) = call.routes.ids.numel(), call.w_up.shape
    if config.get("up_block_m") == 1:  # the direct kernel has no pre-activation to keep
        config |= _tiled_up(call.device, experts, max(routes, 1), up_width, width, call.weights)
    if config.get("down_merged"):  # nor has the merged one
        config |= {"down_merged": 0}
    plan = replace(plan_call(call, config), chained=False)  # its up GEMMs report no rows
    z = call.hidden.new_empty((routes, up_width))
    if routes == 0:
        return call.output().zero_(), z
    with checks.on_device_of(z):
        return run_plan(plan, call, None, partial(launch_up_keeping, z)), z


@lru_cache(maxsize=1024)
def _tiled_up(
    device: Device, experts: int, rows: int, n: int, k: int, weights: WeightFormat
) -> Config:
    return flatten("up", default_gemm(device, experts, rows, n, k, weights))
