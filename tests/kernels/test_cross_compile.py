import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PORTABLE = {
    "combine_rows", "count_routes", "gate_rows", "grouped_gemm", "list_tiles", "route_tokens",
    "scatter_rows", "sort_routes", "tile_groups", "direct_up", "direct_down",
}  # fmt: skip


@pytest.mark.parametrize(
    ("arch", "kernels", "instructions"),
    [
        ("sm_80", set(), {"mma.sync"}),
        (
            "sm_90",
            {"specialized_gemm", "quantize_rows"},
            {"wgmma", "cp.async.bulk.tensor", "setmaxnreg"},
        ),
        ("sm_100", {"quantize_rows"}, {"tcgen05", "cp.async.bulk.tensor"}),
        ("gfx942", set(), {"v_mfma"}),
    ],
)
def test_every_kernel_builds_with_matrix_instructions_and_fits(arch, kernels, instructions):
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.cross_compile", arch],
        cwd=Path(__file__).parents[2],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout)
    assert set(found["kernels"]) == PORTABLE | kernels
    assert set(found["instructions"]) >= instructions
    assert found["spare_smem_bytes"] >= 0
