"""On a GPU, in an installed SGLang: the plug-in against SGLang's own kernel."""

from importlib import import_module

import pytest
import torch

from moetune.kernels.checks import current_device
from moetune.spec import Shape
from moetune.targets.sglang.rules import from_rows
from tests.integrations.sglang.layers import Layer, copy_of, error
from tests.targets.engine.tables import row, store_results

pytestmark = pytest.mark.gpu

SHAPE = Shape(8, 2, 512, 256)
LAYER = {"num_experts": 8, "num_local_experts": 8, "hidden": 512, "ffn": 256}
TOKENS = 40  # past the 32 up to which SGLang sums with another kernel
CASES = {
    "bf16": {},
    "routed_scale": {"routed_scaling_factor": 2.5, "top_k": 3, "inplace": False},
    "clamp": {"swiglu_limit": 10.0},
    "expert_parallel": {"num_experts": 16, "top_k": 4},
    "weights_on_input": {"apply_router_weight_on_input": True, "top_k": 1},
    "fp8": {"blocks": ([128, 128], [128, 128])},
    "fp8_cut_by_tp": {"ffn": 320, "blocks": ([64, 128], [128, 64])},
}


@pytest.fixture(autouse=True)
def _small_server():
    """SGLang's settings, as those of a small server's only rank."""
    pytest.importorskip("sglang", reason="needs SGLang installed")
    import_module("moetune.targets.sglang.binding").check_shape(SHAPE)
    context = import_module("sglang.srt.runtime_context")
    with context.get_schedule().override(chunked_prefill_size=TOKENS, max_running_requests=TOKENS):
        yield


def replayed(layer, batch):
    """The result of a CUDA graph, which is captured after an eager pass as SGLang does."""
    layer(copy_of(batch))
    graph, given = torch.cuda.CUDAGraph(), copy_of(batch)
    with torch.cuda.graph(graph):
        result = layer(given)
    graph.replay()
    return result.clone()


@pytest.mark.parametrize("case", CASES)
def test_our_kernels_match_sglangs(start_sglang, case):
    layer = Layer(**LAYER | CASES[case], dtype=torch.bfloat16)
    # Tokens this large reach the clamp.
    batches = [layer.batch(tokens, size=8.0 if case == "clamp" else 1.0) for tokens in (4, TOKENS)]
    theirs = [layer(copy_of(batch)) for batch in batches]
    their_gemm = start_sglang("kernels")
    tolerance = 0.1 if layer.arguments else 0.015
    for batch, their_result in zip(batches, theirs, strict=True):
        ours = replayed(layer, batch)
        assert error(ours, layer.expected(batch)) < tolerance
        assert error(ours, their_result) < tolerance
    assert their_gemm.call_count == 0


def test_torch_compile_runs_our_kernels(start_sglang):
    their_gemm = start_sglang("kernels")
    layer = Layer(**LAYER, dtype=torch.bfloat16)
    batch = layer.batch(TOKENS)
    result = torch.compile(layer, fullgraph=True, backend="aot_eager")(copy_of(batch))
    assert error(result, layer.expected(batch)) < 0.015
    assert their_gemm.call_count == 0


def test_sglangs_kernel_runs_stored_rows(start_sglang):
    device = current_device()
    config = from_rows(row(3, block_m=16), row(5, block_m=16), device)
    store_results("sglang", {TOKENS: config}, SHAPE, device.name)
    their_gemm = start_sglang("tables")
    layer = Layer(**LAYER, dtype=torch.bfloat16)
    batch = layer.batch(TOKENS)
    assert error(replayed(layer, batch), layer.expected(batch)) < 0.015
    groups = [call.args[14]["GROUP_SIZE_M"] for call in their_gemm.call_args_list]
    assert groups == [3, 5, 3, 5]
