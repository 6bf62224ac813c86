"""Which kernels a backward config runs, for its revision."""

from moetune.spec import Config
from moetune.targets.native.backward_config import parse_backward_config
from moetune.targets.native.traits import Traits

BACKWARD_KERNELS = (
    "activation_gradient",
    "fused_gemm",
    "grouped_outer",
    "specialized_outer",
    "sum_route_parts",
)


def backward_kernels(traits: Traits, config: Config) -> set[str]:
    parsed = parse_backward_config(config)
    kernels = {"count_routes", "sort_routes", "sum_route_parts", "combine_rows"}
    stands_in = not traits.in_whole_steps(64)  # a portable kernel may have to
    if parsed.dact.fuse:
        kernels.add("fused_gemm")
    if stands_in or not (parsed.dact.fuse and traits.gated):
        kernels.add("activation_gradient")
    for parts, portable, specialized in (
        ((parsed.dact, parsed.dx), "grouped_gemm", "specialized_gemm"),
        ((parsed.dup, parsed.ddown), "grouped_outer", "specialized_outer"),
    ):
        kernels |= {specialized if part.specialized else portable for part in parts}
        if stands_in:
            kernels.add(portable)
    return kernels
