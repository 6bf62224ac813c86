"""Real vLLM engines on 4-bit and per-channel FP8 models, with and without the plug-in.

Without it, vLLM runs triton_kernels, Humming and CUTLASS. The six engines share the GPU.
"""

import pytest

from moetune.bench.seeded_model import GPT_OSS_20B, model_config
from tests.integrations.vllm.probes import needs_installed_vllm
from tests.integrations.vllm.test_engine import (
    EAGER,
    GRAPHS,
    SMALL,
    TOKENS,
    assert_logits_match,
    start,
)

pytestmark = [pytest.mark.gpu, needs_installed_vllm]

# Each model, the tolerance of its logits, and its format in the log.
MODELS = {
    "gpt_oss": (model_config(GPT_OSS_20B | TOKENS, layers=2), 0.02, "mxfp4, 16-bit activations"),
    "int4": (model_config(SMALL, "int4_g128", 2), 0.02, "int4_g128, 16-bit activations"),
    "fp8_channel": (model_config(SMALL, "fp8_channel", 2), 0.1, "fp8_channel"),
}
WITH_GRAPHS = EAGER | GRAPHS | {"enforce_eager": False}


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    """Those of the selected tests. All start at once, which takes far longer than the checks."""
    folder, pairs = tmp_path_factory.mktemp("engines"), {}
    ours_only = {"job": {"every_batch": True}, "MOETUNE_PLUGIN": "kernels"}
    selected = [test for test in request.session.items if test.module is request.module]
    for name in {test.callspec.params["name"] for test in selected}:
        model = MODELS[name][0]
        pairs[name] = (
            start(folder / name / "ours", model, WITH_GRAPHS, **ours_only),
            start(folder / name / "theirs", model, EAGER),
        )
    yield pairs
    for pair in pairs.values():
        for probe in pair:
            probe.stop()


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_those_without_the_plugin(engines, name):
    assert_logits_match(engines, name, MODELS[name][1])


@pytest.mark.parametrize("name", MODELS)
def test_all_is_compiled_at_start_up_and_the_log_names_the_format(engines, name):
    ours = engines[name][0]
    assert [kernel for kernel in ours.result()["compiled"] if kernel.startswith("moetune")] == []
    assert f"took model.layers.[0-1].mlp.experts ({MODELS[name][2]})" in ours.log
