import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PORTABLE = {
    "combine_rows", "count_routes", "gate_rows", "grouped_gemm", "list_tiles", "route_tokens",
    "scatter_rows", "sort_routes", "tile_groups", "direct_up", "direct_down", "finish_splits",
    "clear_rows",
}  # fmt: skip


def run_without_the_interpreter(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", f"tests.kernels.{script}", *arguments],
        cwd=Path(__file__).parents[2],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def test_repeated_launches_are_those_that_triton_would_make():
    assert run_without_the_interpreter("repeat_launches") == 5 * 2 + 2 * 4 + 2 + 2 * 2


@pytest.mark.parametrize(
    ("arch", "kernels", "instructions"),
    [
        ("sm_80", set(), {"mma.sync"}),
        (
            "sm_90",
            {"specialized_gemm", "quantize_rows", "unpin"},
            {"wgmma", "cp.async.bulk.tensor", "setmaxnreg"},
        ),
        ("sm_100", {"quantize_rows"}, {"tcgen05", "cp.async.bulk.tensor"}),
        ("gfx942", set(), {"v_mfma"}),
    ],
)
def test_every_kernel_builds_with_matrix_instructions_and_fits(arch, kernels, instructions):
    found = run_without_the_interpreter("cross_compile", arch)
    assert set(found["kernels"]) == PORTABLE | kernels
    assert set(found["instructions"]) >= instructions
    assert found["spare_smem_bytes"] >= 0
