"""Real compilation of training's kernels, for GPUs that are not there."""

import pytest

from tests.kernels.offline import run_without_the_interpreter

EVERYWHERE = {
    "activate_rows", "activation_gradient", "group_offsets", "group_sums", "grouped_outer",
    "route_dots", "route_gradient", "sum_route_parts",
}  # fmt: skip
HOPPER = {"fused_gemm", "specialized_outer"}


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_every_kernel_builds_and_fits(arch):
    found = run_without_the_interpreter("cross_compile_training", arch)
    assert set(found["kernels"]) >= EVERYWHERE
    assert set(found["kernels"]) & HOPPER == (HOPPER if arch == "sm_90" else set())
    assert found["spare_smem_bytes"] >= 0
