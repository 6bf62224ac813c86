import os
import subprocess
import sys
from pathlib import Path

import pytest

from moetune.db.store import Store
from moetune.kernels import checks
from moetune.spec import Shape
from tests.runtime.layers import PLACE, config, entry

ROOT = Path(__file__).parents[2]
NO_GPU = pytest.mark.skipif(PLACE == "cuda", reason="runs on the GPU in bf16 instead")


@pytest.mark.parametrize(
    "dtype", [pytest.param("fp16", marks=NO_GPU), pytest.param("bf16", marks=pytest.mark.gpu)]
)
def test_stored_configs_run_through_http_and_from_a_file(tmp_path, dtype):
    shape = Shape(4, 2, 64, 32, dtype)
    with Store(tmp_path / "t.db") as store:
        rows = [entry(tokens, config(), shape) for tokens in (3, 9)]
        store.offer(rows, devices=[checks.current_device()], force=True)
    script = [sys.executable, ROOT / "benchmarks" / "stored_configs.py"]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [*script, "--db", tmp_path / "t.db", "--shape", f"4,2,64,32,{dtype}"],
        capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path},
    )  # fmt: skip
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("exact from http://127.0.0.1") == 2
    assert done.stdout.count("table.json") == 2
