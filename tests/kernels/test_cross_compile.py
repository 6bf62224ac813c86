"""Real compilation for GPUs that are not there."""

import pytest

from moetune.targets.native.clusters import triton_has_clusters
from tests.kernels.offline import run_without_the_interpreter

pytestmark = pytest.mark.slow

PORTABLE = {
    "combine_rows", "count_routes", "gate_rows", "grouped_gemm", "list_tiles", "route_tokens",
    "scatter_rows", "sort_routes", "tile_groups", "direct_up", "direct_down", "finish_splits",
    "clear_rows", "direct_up_routing",
}  # fmt: skip


def test_repeated_launches_are_those_that_triton_would_make():
    direct_layers = 5 * 2  # up and down
    tiled_layers = 2 * 4  # sort, up, down and combine
    stages = 2  # top-k, and the list of tiles
    bare_gemms = 2 * 2  # the tile table and the GEMM
    launches = run_without_the_interpreter("repeat_launches")
    assert launches == direct_layers + tiled_layers + stages + bare_gemms


@pytest.mark.parametrize(
    ("arch", "kernels", "instructions"),
    [
        ("sm_80", set(), {"mma.sync"}),
        (
            "sm_90",
            {
                "specialized_gemm",
                "merged_gemms",
                "widening_gemm",
                "quantize_rows",
                "quantize_whole_rows",
                "unpin",
            }
            | {"combine_compact", "widening_down"}
            | ({"clustered_gemm"} if triton_has_clusters() else set()),
            {"wgmma", "cp.async.bulk.tensor", "setmaxnreg"},
        ),
        ("sm_100", {"quantize_rows", "quantize_whole_rows"}, {"tcgen05", "cp.async.bulk.tensor"}),
        ("gfx942", set(), {"v_mfma"}),
    ],
)
def test_every_kernel_builds_with_matrix_instructions_and_fits(
    arch, kernels, instructions, monkeypatch
):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")  # as from Triton 3.10 on
    found = run_without_the_interpreter("cross_compile", arch)
    assert set(found["kernels"]) == PORTABLE | kernels
    assert set(found["instructions"]) >= instructions
    assert found["spare_smem_bytes"] >= 0
    assert found["fused_multiply_add"]
