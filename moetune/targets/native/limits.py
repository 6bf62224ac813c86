"""Which native configs a device can run."""

from dataclasses import replace
from functools import lru_cache

from moetune.errors import IllegalConfigError
from moetune.spec import FP8_BLOCK, Config, Device
from moetune.targets.native.config import (
    TRAFFIC_SWITCHES,
    GemmConfig,
    LayerConfig,
    SchedConfig,
    parse_layer_config,
    unclustered,
    without_traffic_switches,
)
from moetune.targets.native.resources import accumulator_registers, smem_bytes, weights_per_thread
from moetune.weights import WeightFormat

INLINE_ROUTES = 64  # the most routes that GEMM tiles can schedule for themselves
# Up to here each program of the sort counts all routes itself, sooner than a second launch could.
UNCOUNTED_ROUTES = 2048
_SIZES = (16, 32, 64, 128, 256)
SPECIALIZED_ROWS = (32, 64, 96, 128, 160)
WIDENING_ROWS = (8, 16, *SPECIALIZED_ROWS)
SWAPPED_FP8_ROWS = (16, 32, 64)
LINE_WEIGHTS = 256  # of 4 bits, in a cache line
SPECIALIZED_FP8 = GemmConfig(128, 256, FP8_BLOCK, 4, 8, tma=1, persistent=1, specialized=1)
SPLITS = (1, 2, 4, 8, 16)
_SWITCHES = ("tma", "swap", "persistent", "specialized", "overlap", "scatter", *TRAFFIC_SWITCHES)
_SCHED_SWITCHES = ("inline", "pin", "quantize", "chain", "ragged", "apart")
_ROUTING_WARPS = 8192  # about as many as a Hopper GPU holds at once
_DIRECT_RUN = 8  # neighbouring weights that a thread of a direct kernel takes
_WARPS = (1, 2, 4, 8, 16)


def specialized_step(weights: WeightFormat) -> int:
    """The specialized kernel's block_k, for weights of 8 or 16 bits: 128 bytes of a row."""
    return 128 if weights.fp8_activations else 64


def _specialized_rows(weights: WeightFormat) -> tuple[int, ...]:
    if weights.code:
        return WIDENING_ROWS
    return (*SWAPPED_FP8_ROWS, 128) if weights.activation_group else SPECIALIZED_ROWS


def steps_outward(gemm: GemmConfig, k: int) -> bool:
    """Whether the 4-bit Hopper kernel takes its steps from the middle of a row to both ends.

    Where rows are not whole cache lines, one's end shares a line with the next one's start. From
    left to right, that line would have left the L2 cache before its second use.
    """
    return gemm.block_k == LINE_WEIGHTS and k % LINE_WEIGHTS != 0


def widening_run(k: int) -> int:
    """The column tiles that a persistent program of the 4-bit Hopper kernel takes.

    With a short K, one tile would not repay a program's start.
    """
    return max(1, 1536 // k)


def can_overlap(gemm: GemmConfig, weights: WeightFormat) -> bool:
    large = gemm.block_m >= 128 and gemm.block_n == 256 and not weights.code
    return large and bool(gemm.specialized) and not (gemm.swap or gemm.scatter)


def can_route(up: GemmConfig, routes: int, up_width: int, weights: WeightFormat) -> bool:
    """Whether a direct up kernel can find its own experts for less than a launch would cost.

    Each warp repeats the search. With 16-bit weights, more of that hides behind the loads.
    """
    most = _ROUTING_WARPS * (1 if weights.scaled else 2)
    return routes * up_width * up.warps <= most * up.block_n


def routes_with_more_rows(up: GemmConfig, routes: int, up_width: int) -> bool:
    """Whether a direct up tile should take twice its rows if it routes too.

    A second wave of warps would pay for the search again. While all threads lie along K, more rows
    leave the order of each row's sum as it is.
    """
    along_k = _DIRECT_RUN * 32 * up.warps <= up.block_k <= 2048
    return up.block_n == 2 and along_k and routes * up_width * up.warps > 2 * _ROUTING_WARPS


def shortest_step(weights: WeightFormat) -> int:
    """Along K: whole groups of scales, and for quantised weights a row of 16 bytes or more."""
    if not weights.scaled:
        return 16
    return max(weights.scale_block[1] if weights.scale_block else 0, 32)


def _why_not_on_or_off(part: GemmConfig | SchedConfig, switches: tuple[str, ...]) -> str | None:
    for switch in switches:
        if getattr(part, switch) not in (0, 1):
            return f"{switch} must be 0 or 1"
    return None


def why_illegal_gemm(gemm: GemmConfig, device: Device, weights: WeightFormat) -> str | None:
    """Why the device cannot run this GEMM config, if it cannot. See `check_gemm` for clusters."""
    if reason := _why_not_on_or_off(gemm, _SWITCHES):
        return reason
    if gemm.splits not in SPLITS:
        return "splits must be a power of two up to 16"
    if gemm.splits > 1 and (gemm.specialized or gemm.persistent or gemm.scatter):
        return "splits goes with none of specialized, persistent and scatter"
    if gemm.overlap and not can_overlap(gemm, weights):
        return "overlap needs a specialized tile from 128 x 256, with no swap or scatter"
    heights = _specialized_rows(weights) if gemm.specialized else _SIZES
    if gemm.block_m not in heights:
        return f"block_m cannot be {gemm.block_m}: in {weights.name} this kernel takes {heights}"
    if gemm.block_n not in _SIZES[1:] or gemm.block_k not in _SIZES:
        return "block_n must be a power of two from 32 to 256, and block_k one from 16"
    if gemm.warps not in _WARPS or not 1 <= gemm.stages <= 16:
        return "warps must be a power of two up to 16, and stages from 1 to 16"
    if gemm.specialized:
        if reason := _why_not_specialized(gemm, device, weights):
            return reason
    elif weights.activation_group not in (None, gemm.block_k):
        return f"block FP8 needs block_k {weights.activation_group}, so that a step has one scale"
    elif gemm.block_k < shortest_step(weights):
        return f"{weights.name} needs a block_k of {shortest_step(weights)} or more"
    if (needed := smem_bytes(gemm, device, weights)) > device.smem_bytes:
        return (
            f"it needs {needed:,} bytes of shared memory; {device.name} has {device.smem_bytes:,}"
        )
    if accumulator_registers(gemm, device) > 256:
        return "its accumulator does not fit in registers"
    return None


def _is_hopper(device: Device) -> bool:
    """The interpreter takes any config, and runs a stand-in."""
    return device.capability == 90 or device.arch == "cpu"


def _why_not_specialized(gemm: GemmConfig, device: Device, weights: WeightFormat) -> str | None:
    if not _is_hopper(device):
        return f"the specialized kernel needs a Hopper GPU, not {device.name}"
    if weights.code:
        return _why_not_widening(gemm)
    if weights.scale_block not in (None, (FP8_BLOCK, FP8_BLOCK)):
        return f"the specialized kernel has no {weights.name}"
    step = specialized_step(weights)
    if weights.scale_block:
        if (gemm.block_n, gemm.block_k, gemm.warps) != (256, step, 8):
            return "in block FP8 the specialized kernel needs block_n 256, block_k 128 and 8 warps"
        if bool(gemm.swap) != (gemm.block_m in SWAPPED_FP8_ROWS):
            return "in block FP8 a specialized tile has swap if, and only if, it is under 128 rows"
    elif (gemm.block_n, gemm.warps) not in ((128, 4), (256, 8)) or gemm.block_k != step:
        return f"the specialized kernel needs block_k {step} and block_n 128 or 256, 32 per warp"
    if gemm.stages < 2 or not gemm.tma or not gemm.persistent:
        return "the specialized kernel needs tma, persistent and at least 2 stages"
    return None


def _why_not_widening(gemm: GemmConfig) -> str | None:
    if (gemm.block_n, gemm.warps) != (128, 4) or gemm.block_k not in (128, 256):
        return "in 4 bits the specialized kernel needs block_n 128, 4 warps and block_k 128 or 256"
    if gemm.stages < 2 or not gemm.tma or not gemm.swap:
        return "in 4 bits the specialized kernel needs tma, swap and at least 2 stages"
    return None


def _why_not_direct(gemm: GemmConfig, device: Device, weights: WeightFormat) -> str | None:
    widens = int(bool(gemm.specialized and weights.code))
    if gemm != GemmConfig(1, gemm.block_n, gemm.block_k, 1, gemm.warps, specialized=widens):
        return "with block_m 1, stages and splits must be 1 and every switch 0"
    if widens and not _is_hopper(device):
        return f"the specialized kernel needs a Hopper GPU, not {device.name}"
    if widens and (gemm.block_n != 16 or gemm.block_k < 128):
        return "with block_m 1, the specialized kernel needs block_n 16 and a block_k from 128"
    shortest = shortest_step(weights)
    if gemm.block_n not in (2, 4, 8, 16, 32, 64) or gemm.warps not in _WARPS:
        return "with block_m 1, block_n must be a power of two from 2 to 64, and warps one up to 16"
    if gemm.block_k not in (*_SIZES, 512, 1024, 2048, 4096) or gemm.block_k < shortest:
        return f"with block_m 1, block_k must be a power of two from {shortest} to 4096"
    if weights_per_thread(gemm, device) > 256:
        return "one step's weights do not fit in registers"
    return None


def check_gemm(gemm: GemmConfig, device: Device, weights: WeightFormat, part: str = "") -> None:
    """`part` is "up" or "down" in a layer. Only that has routes, which the direct kernels need."""
    judge = _why_not_direct if part and gemm.direct else why_illegal_gemm
    reason = judge(unclustered(gemm), device, weights)
    if gemm.clustered and (part == "up" or weights.scaled or not gemm.overlap):
        reason = "a specialized tile of 256 rows needs 16-bit weights, overlap and no activation"
    if gemm.scatter and part != "down":
        reason = "only a layer's down GEMM can scatter"
    if gemm.compact and part != "down":
        reason = "only a layer's down GEMM can be compact"
    if (gemm.merged or gemm.held) and part != "down":
        reason = "only a layer's down GEMM can be merged or held"
    if gemm.direct and gemm.specialized and part == "up":
        reason = "only the direct down kernel can be specialized"
    if gemm.paced and part != "up":
        reason = "only a layer's up GEMM can be paced"
    if gemm.overlap and part == "up":
        reason = "a GEMM with an activation cannot overlap"
    if reason:
        name = f"the {part} GEMM" if part else "the GEMM"
        raise IllegalConfigError(f"illegal config for {name}: {reason}")


@lru_cache(maxsize=4096)
def checked_layer_config(config: Config, device: Device, weights: WeightFormat) -> LayerConfig:
    layer = parse_layer_config(config)
    sched = layer.sched
    if sched.block not in (32, 64, 128, 256) or sched.threads not in (64, 128, 256, 512, 1024):
        raise IllegalConfigError(
            "illegal config for the scheduler: block must be a power of two from 32 to 256, "
            "and threads one from 64 to 1024"
        )
    if reason := _why_not_on_or_off(sched, _SCHED_SWITCHES):
        raise IllegalConfigError(f"illegal config for the scheduler: {reason}")
    up, down = (_as_it_applies(gemm, device, weights) for gemm in (layer.up, layer.down))
    check_gemm(up, device, weights, "up")
    check_gemm(down, device, weights, "down")
    return LayerConfig(sched, up, down)


def _as_it_applies(gemm: GemmConfig, device: Device, weights: WeightFormat) -> GemmConfig:
    """Without the traffic switches that its kernel lacks.

    They are not refused, since programs change a few fields of a config that may have them.
    """
    if reason := _why_not_on_or_off(gemm, TRAFFIC_SWITCHES):
        raise IllegalConfigError(f"illegal config: {reason}")
    if gemm.direct or not gemm.specialized:
        return without_traffic_switches(gemm)
    if weights.code:
        gemm = replace(gemm, prefetch=0, paced=0)
    if weights.scaled or gemm.scatter:
        gemm = replace(gemm, merged=0, held=0)
    if gemm.scatter or smem_bytes(gemm, device, weights) > device.smem_bytes:
        gemm = replace(gemm, compact=0)
    return gemm
