"""A layer that is given logits: the direct up kernel routes by itself where it can."""

import math

import pytest
import torch

from moetune.errors import InputError
from moetune.kernels.layer import fused_experts
from moetune.kernels.plan import Step, routes_in_up
from moetune.kernels.topk import checked_router, fused_topk
from moetune.ops import reference
from moetune.targets.native.config import GemmConfig, LayerConfig, SchedConfig
from moetune.targets.native.limits import routes_with_more_rows
from moetune.weights import BF16, BLOCK_FP8
from tests.kernels.cases import DEVICE, GPU, HALF, assert_close, layer_config, layer_inputs, randn
from tests.kernels.quantized import KINDS, QuantizedLayer

INSIDE = [Step.UP_ROUTING, Step.DOWN_DIRECT]
LOGIT_DTYPES = [torch.float16, torch.float32, *[torch.bfloat16] * GPU]


def direct(warps=2):
    gemm = GemmConfig(1, 32, 128, 1, warps)
    return LayerConfig(SchedConfig(64, 128), gemm, gemm).flat()


def routed(tensors, router, config, **options):
    """The result, the weights and ids that the layer wrote, and its steps."""
    routes, steps = router.new_routes(), []
    out = fused_experts(
        *tensors[:3], *routes, config, router=router, after_step=steps.append, **options
    )
    return out, *routes, steps


def test_a_layer_of_many_warps_leaves_the_search_to_the_top_k_kernel():
    def narrow(block_n):
        return layer_config("direct") | {"up_block_n": block_n, "up_warps": 2}

    assert routes_in_up(narrow(4), routes=8, up_width=1536, weights=BLOCK_FP8)
    assert not routes_in_up(narrow(4), routes=16, up_width=1536, weights=BLOCK_FP8)
    assert not routes_in_up(narrow(2), routes=8, up_width=1536, weights=BLOCK_FP8)
    assert routes_in_up(narrow(2), routes=8, up_width=1536, weights=BF16)
    assert not routes_in_up(layer_config("tma"), routes=1, up_width=64, weights=BF16)


def assert_same(found, expected, rtol=0):
    torch.testing.assert_close(found, expected, rtol=rtol, atol=0, equal_nan=True)


def best_first(logits, top_k):
    """NaN counts as minus infinity, and ties go to the lower id."""
    rows = [[-math.inf if math.isnan(x) else x for x in row] for row in logits.tolist()]
    return [sorted(range(len(row)), key=lambda e: -row[e])[:top_k] for row in rows]


def awkward_logits(experts, dtype):
    info = torch.finfo(dtype)
    logits = randn(6, experts, dtype=dtype)
    logits[0] = logits[0].round()  # many ties
    logits[1] = -logits[1].abs() - 1
    logits[1, 1::3], logits[1, 2::3] = -0.0, 0.0
    logits[2], logits[2, -1] = math.nan, -3
    logits[2, 1::2] = -math.inf
    logits[3] = -1 - info.eps * torch.randperm(experts, device=DEVICE)  # neighbouring floats
    edges = [-info.tiny / 4, info.max, info.tiny / 4, math.inf, info.min]
    logits[4], logits[4, -5:] = -math.inf, torch.tensor(edges, dtype=dtype)
    return logits


@pytest.mark.parametrize("dtype", LOGIT_DTYPES, ids=str)
@pytest.mark.parametrize(("experts", "top_k", "warps"), [(5, 5, 1), (72, 3, 2), (256, 8, 2)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_program_picks_the_experts_of_the_top_k_kernel(experts, top_k, warps, dtype):
    logits, config = awkward_logits(experts, dtype), direct(warps)
    tensors = layer_inputs(len(logits), experts, top_k, 32, 16)
    router = checked_router(logits, top_k, renormalize=True)
    out, weights, ids, steps = routed(tensors, router, config)
    assert steps == INSIDE
    assert ids.tolist() == best_first(logits, top_k)
    separate = fused_topk(logits, top_k, renormalize=True)
    # Logits that cannot be loaded as vectors are spread over all warps, whose number then decides
    # the order of the softmax's sum.
    assert_same((weights, ids), separate, rtol=1e-6 if experts == 72 else 0)
    assert_same(out, fused_experts(*tensors[:3], weights, ids, config))


@pytest.mark.parametrize("dtype", LOGIT_DTYPES, ids=str)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_programs_agree_even_where_the_weights_are_not_numbers(dtype):
    """Such weights would hide a wrong expert, so they are replaced between the two kernels."""
    logits = awkward_logits(40, dtype)
    tensors, router = layer_inputs(len(logits), 40, 6, 32, 16), checked_router(logits, 6)
    weights, ids = router.new_routes()
    out = fused_experts(
        *tensors[:3], weights, ids, direct(), router=router,
        after_step=lambda _: weights.copy_(tensors[3]),
    )  # fmt: skip
    expected_ids = torch.tensor(best_first(logits, 6), device=DEVICE)
    assert_close(out, reference.fused_experts(*tensors[:4], expected_ids))


@pytest.mark.parametrize(
    ("experts", "options", "config"),
    [
        (8, {"scoring": "sigmoid"}, direct()),
        (8, {"bias": torch.linspace(0, 1, 8, device=DEVICE)}, direct()),
        (8, {"groups": 4, "top_groups": 2}, direct()),
        (520, {}, direct()),
        (8, {}, layer_config("direct", down="pointer")),
        (8, {}, layer_config("pointer", inline=1)),
    ],
)
def test_what_it_does_not_cover_is_routed_by_a_kernel_of_its_own(experts, options, config):
    tensors, logits = layer_inputs(2, experts, 2, 32, 16), randn(2, experts, dtype=torch.float32)
    out, _, _, steps = routed(tensors, checked_router(logits, 2, **options), config)
    assert steps[0] is Step.ROUTE and Step.UP_ROUTING not in steps
    routes = reference.fused_topk(logits, 2, **options)
    assert_close(out, reference.fused_experts(*tensors[:3], *routes))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_rank_runs_only_its_own_experts_and_no_padding():
    tensors, logits = layer_inputs(3, 4, 3, 32, 16), randn(3, 20)[:, 3:11]
    expert_map = torch.tensor([-1, 3, -1, 0, 2, -1, -1, 1], device=DEVICE)
    padding = torch.tensor([False, True, False], device=DEVICE)
    tensors[0][1] = logits[1] = math.nan
    router = checked_router(logits, 3, padding=padding)
    out, _, ids, steps = routed(tensors, router, direct(), expert_map=expert_map)
    assert steps == INSIDE
    assert ids[1].eq(-1).all() and out[1].eq(0).all()
    routes = reference.fused_topk(logits[::2], 3)
    expected = reference.fused_experts(
        tensors[0][::2], *tensors[1:3], *routes, expert_map=expert_map
    )
    assert_close(out[::2], expected)


@pytest.mark.parametrize("name", KINDS)
def test_quantised_experts_with_biases(name):
    layer, logits = QuantizedLayer(name, 2, 4, 2, 128, 64, biased=True), randn(2, 4)
    router, steps = checked_router(logits, 2), []
    layer.weights, layer.ids = router.new_routes()
    out = layer.run(direct(), router=router, after_step=steps.append)
    assert steps == INSIDE
    layer.weights, layer.ids = reference.fused_topk(logits, 2)
    layer.assert_right(out, widened=True)


def test_logits_of_other_experts_and_a_wrong_mask_are_refused():
    with pytest.raises(InputError, match=r"gating must have shape \[2, 4\]"):
        routed(layer_inputs(2, 4, 2, 32, 16), checked_router(randn(2, 5), 2), direct())
    with pytest.raises(InputError, match=r"padding must be torch\.bool"):
        checked_router(randn(2, 4), 2, padding=randn(2))


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "ffn"), [(128, 16), (2048, 256)])
def test_in_a_graph_no_layer_sees_the_routes_of_the_one_before(width, ffn):
    """The down kernel starts early, and the layers' routes share their memory."""
    hidden, w_up, w_down, *_ = layer_inputs(1, 128, 8, width, ffn)
    logits, config = randn(24, 1, 128, dtype=HALF), direct()

    def inside(one):
        return routed((hidden, w_up, w_down), checked_router(one, 8), config)[0]

    def separately(one):
        return fused_experts(hidden, w_up, w_down, *fused_topk(one, 8), config)

    graphs = []
    for layer in (inside, separately):
        layer(logits[0])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs.append((graph, torch.cat([layer(one) for one in logits])))
    for _ in range(100):
        logits.normal_()
        for graph, _ in graphs:
            graph.replay()
        assert torch.equal(graphs[0][1], graphs[1][1])


def test_only_a_tile_whose_warps_exceed_one_wave_takes_more_rows_to_route():
    two_rows = GemmConfig(1, 2, 1024, 1, 2)
    assert routes_with_more_rows(two_rows, routes=8, up_width=1536)
    assert not routes_with_more_rows(two_rows, routes=8, up_width=512)
    assert not routes_with_more_rows(GemmConfig(1, 2, 256, 1, 2), routes=8, up_width=1536)


@pytest.mark.gpu
@pytest.mark.parametrize(("block_k", "warps"), [(512, 2), (1024, 2), (1024, 4), (2048, 2)])
def test_those_rows_change_no_bit(block_k, warps):
    tensors, router = layer_inputs(1, 16, 8, 2304, 1536 // warps), checked_router(randn(1, 16), 8)
    config = direct() | {"up_block_n": 2, "up_block_k": block_k, "up_warps": warps}
    assert routes_with_more_rows(GemmConfig(1, 2, block_k, 1, warps), 8, tensors[1].shape[1])
    out, weights, ids, steps = routed(tensors, router, config)
    assert steps == INSIDE
    assert_same(out, fused_experts(*tensors[:3], weights, ids, config))
