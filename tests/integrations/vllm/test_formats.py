"""Checkpoints in each format, through vLLM's real layers and weight loader, to our kernels."""

import pytest

from tests.integrations.vllm.probes import Probe, needs_importable_vllm
from tests.integrations.vllm.test_layers import succeeded

pytestmark = [needs_importable_vllm, pytest.mark.slow]

# Each layer, and its format in the log. Floats are left out, since their type follows the device.
TAKEN = {
    **dict.fromkeys(["biases", "step", "minimax", "gpt_oss_dense"]),
    "fp8_channel": "fp8_channel",
    "fp8_tensor": "fp8_tensor",
    "int4": "int4_g128",
    **dict.fromkeys(["int4_zeros", "int4_gpt_oss", "awq"], "int4_g32"),
    **dict.fromkeys(["gptq", "gptq_biases"], "int4_g64"),
    **dict.fromkeys(["mxfp4_clamped", "mxfp4_compressed", "gpt_oss", "gpt_oss_tp_rank"], "mxfp4"),
    **dict.fromkeys(["nvfp4_compressed", "nvfp4_modelopt"], "nvfp4"),
}
LEFT = {
    "fixed_scales": "its activations have fixed scales",
    "int8": "its weights are int8, scaled in groups of 32",
    "group_16": "its weights are int4, scaled in groups of 16",
    "dropped_biases": "CompressedTensorsW8A8Fp8MoEMethod does not load its biases",
    "other_alpha": "its swigluoai_uninterleave activation has an alpha or a beta",
    "other_limit": "its swigluoai activation is clamped at 5.0",
    "unknown_order": "swigluoai has no one meaning with Mxfp4MoEMethod",
    "gpt_oss_constants": "silu has no one meaning with GptOssMxfp4MoEMethod",
}


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm") / "formats"
    return Probe("format_probe.py", folder, MOETUNE_PLUGIN="kernels").result()


@pytest.mark.parametrize("name", TAKEN)
def test_our_kernels_compute_what_the_checkpoint_says(formats, name):
    facts = succeeded(formats[name])
    print(name, facts)
    assert facts["experts"] == "MoetuneExperts"
    tolerance = 0.2 if name.startswith("fp8") else 0.02
    assert max(*facts["errors"], facts["error_after_moving"]) < tolerance
    # Only zero points grow, from half a byte to one.
    assert facts["new_memory"] < (0.06 if name in ("int4_zeros", "awq") else 0.001)


def test_the_log_names_each_format(formats):
    [line] = formats["log"]
    assert line.startswith(f"moetune: {len(TAKEN)} of {len(TAKEN) + len(LEFT)} MoE layers use")
    for dtype in filter(None, TAKEN.values()):
        assert (f"({dtype})" if "fp8" in dtype else f"({dtype}, 16-bit activations)") in line


@pytest.mark.parametrize("name", LEFT)
def test_a_layer_that_would_differ_stays_with_the_engine(formats, name):
    assert succeeded(formats[name])["experts"] != "MoetuneExperts"
    assert f"({LEFT[name]})" in formats["log"][0]


@pytest.mark.parametrize(
    "name", ["fp8_channel", "fp8_tensor", "int4_g32", "mxfp4", "nvfp4", "gpt_oss"]
)
def test_the_benchmarks_peers_get_the_weights_that_its_reference_has(formats, name):
    assert succeeded(formats[f"bench_{name}"])["error"] < 1
