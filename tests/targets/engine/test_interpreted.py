"""The engines' real kernels in each quantised format, against our reference, without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from moetune.weights import weight_format
from tests.engine_functions import SOURCES, needs_sources
from tests.targets.engine.tables import ENGINES

pytestmark = [needs_sources, pytest.mark.slow]


@pytest.mark.parametrize("engine", ENGINES)
def test_the_check_passes_the_engines_kernel_and_fails_a_neighbours_scales(engine):
    path = [Path(__file__).parents[3]]
    if engine == "vllm":
        path += [SOURCES.absolute(), SOURCES.absolute() / "imports"]
    variables = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_NO_USAGE_STATS": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.targets.engine.interpreted", engine],
        env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(map(str, path))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    cases = json.loads(done.stdout.splitlines()[-1])
    assert {"fp8_tensor", "fp8_channel", "int8_channel", "int8_g64", "int4_g32 ep2"} <= set(cases)
    for case, found in cases.items():
        tolerance = weight_format(case.split()[0]).tolerance
        assert max(found["row"], found["own choice"]) < tolerance / 2, case
        assert found["wrong scales"] > 2 * tolerance, case
        assert found["same default"], case
