import subprocess
import sys
from inspect import Parameter, signature

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import moetune
from moetune.errors import IllegalConfigError, InputError
from moetune.ops import reference
from moetune.spec import Shape
from moetune.weights import BLOCK_FP8, weight_format
from tests.runtime.layers import PLACE, Layer, config

GEMM = {"block_m": 16, "block_n": 32, "block_k": 32, "stages": 2, "warps": 4}


def calls():
    """Each op's arguments."""
    x = Layer.random()
    rows, _, _, offsets, position = reference.permute(x.hidden, x.ids, 4)
    return {
        "fused_experts": x.args,
        "fused_moe": (x.hidden, x.gating, x.w_up, x.w_down, 2),
        "grouped_mm": (rows, x.w_up.transpose(1, 2), offsets[1:].int()),
        "fused_topk": (x.gating, 2, "sigmoid", True),
        "permute": (x.hidden, x.ids, 4),
        "unpermute": (rows, position, x.weights, 0.5),
        "silu_and_mul": (x.hidden,),
        "schedule_tiles": (offsets, 16, 4),
    }


OPS = sorted(set(moetune.__all__) - {"Experts", "configure", "explain", "record_routing", "warmup"})


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def test_import_loads_nothing_heavy():
    heavy = "{'torch', 'triton', 'transformers', 'sqlalchemy', 'httpx', 'numpy'}"
    code = (
        f"import sys, moetune; sys.exit(str({heavy} & set(sys.modules)).replace('set()', '') or 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", OPS)
def test_op_matches_its_reference(name):
    args = calls()[name]
    if name == "fused_moe":
        expected = reference.fused_experts(*Layer.random().args)
    else:
        expected = getattr(reference, name)(*args)
    got = getattr(moetune, name)(*args)
    for one, other in zip(as_tuple(got), as_tuple(expected), strict=True):
        torch.testing.assert_close(one, other.to(one.dtype), atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("name", OPS)
def test_opcheck(name):
    public = signature(getattr(moetune, name)).parameters.values()
    operator = getattr(torch.ops.moetune, name).default
    assert [(p.name, p.default) for p in public if p.name != "out"] == [
        (a.name, a.default_value if a.has_default_value() else Parameter.empty)
        for a in operator._schema.arguments
    ]
    torch.library.opcheck(operator, calls()[name])


@pytest.mark.parametrize("name", OPS)
def test_op_compiles_whole(name):
    args = calls()[name]
    op = getattr(moetune, name)
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*args), op(*args), atol=0, rtol=0)


@pytest.mark.parametrize("explicit", [None, config(), dict(config())], ids=type)
def test_one_graph_serves_every_token_count(explicit):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(fullgraph=True, backend=backend)
    def block(hidden, gating, w_up, w_down):
        return moetune.fused_moe(hidden, gating, w_up, w_down, 2, config=explicit)

    for tokens in (3, 8, 21):
        x = Layer.random(tokens)
        torch._dynamo.mark_dynamic(x.hidden, 0)
        torch._dynamo.mark_dynamic(x.gating, 0)
        x.assert_right(block(x.hidden, x.gating, x.w_up, x.w_down))
    assert len(graphs) == 1


def test_keyword_extras_reach_the_kernels():
    x = Layer.random(shape=Shape(4, 2, 64, 32, "fp16", "relu2_no_mul"))
    gating = torch.randn(8, 8, generator=torch.Generator().manual_seed(1)).to(PLACE)
    routing = {"bias": gating[0] / 4, "groups": 4, "top_groups": 2}
    expert_map = torch.tensor([-1, 0, 1, -1, 2, -1, 3, -1], device=PLACE)
    options = {"activation": "relu2_no_mul", "expert_map": expert_map}
    x.weights, x.ids = reference.fused_topk(gating, 5, "sigmoid", True)
    x.assert_right(moetune.fused_experts(*x.args, **options), **options)  # top-k above local E
    x.weights, x.ids = reference.fused_topk(gating, 3, "sigmoid", True, **routing)
    args = (x.hidden, gating, x.w_up, x.w_down, 3, "sigmoid", True)
    x.assert_right(moetune.fused_moe(*args, **routing, **options), **options)


def test_explicit_configs_are_used_and_checked(launched):
    x = Layer.random()
    x.assert_right(moetune.fused_experts(*x.args, config=dict(config())))
    assert launched == [config()]
    for bad in ({"up_block_m": 17}, {"up_block_m": -16}, {"up_block_m": "x"}, {"colour": 1}):
        with pytest.raises(IllegalConfigError, match=r"block_m|colour"):
            moetune.fused_experts(*x.args, config=config() | bad)
    a, b = x.hidden.view(4, 2, 64), x.w_down
    out = moetune.grouped_mm(a, b, config=GEMM)
    assert reference.output_error(out, reference.grouped_mm(a, b)) < weight_format("fp16").tolerance
    with pytest.raises(IllegalConfigError, match="colour"):
        moetune.grouped_mm(a, b, config=GEMM | {"colour": 1})


def test_empty_batch():
    x = Layer.random(0)
    assert moetune.fused_moe(x.hidden, x.gating, x.w_up, x.w_down, 2).shape == (0, 64)


def test_bad_input_is_named():
    x = Layer.random()
    with pytest.raises(InputError, match="gating"):
        moetune.fused_moe(x.hidden, x.gating.repeat(1, 2), x.w_up, x.w_down, 2)
    with pytest.raises(InputError, match="w_down"):
        moetune.fused_experts(x.hidden, x.w_up, x.w_down[0], x.weights, x.ids)
    with pytest.raises(InputError, match="topk_ids"):
        moetune.fused_experts(*x.args[:4], x.ids[0])
    with pytest.raises(InputError, match="topk_ids"):
        moetune.fused_experts(*x.args[:4], x.ids.tolist())
    with pytest.raises(InputError, match="activation"):
        moetune.fused_experts(*x.args, activation="tanh")
    with pytest.raises(InputError, match="b must"):
        moetune.grouped_mm(x.hidden, x.w_down[0])


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("watched", [False, True])
def test_an_argument_of_another_type_is_named(name, watched):
    op, args = getattr(moetune, name), list(calls()[name])
    if watched and args[0].is_floating_point():
        args[0] = args[0].clone().requires_grad_()
    for index, parameter in enumerate(list(signature(op).parameters)[: len(args)]):
        if parameter != "renormalize":  # anything has a truth value
            with pytest.raises(InputError, match=parameter):
                op(*args[:index], [1], *args[index + 1 :])


def test_a_config_or_token_count_of_another_type_is_named():
    x = Layer.random()
    with pytest.raises(IllegalConfigError, match="mapping"):
        moetune.fused_experts(*x.args, config="fast")
    with pytest.raises(InputError, match="tokens"):
        moetune.warmup(x.w_up, x.w_down, 2, None)


@pytest.mark.parametrize("name", OPS)
def test_a_tensor_subclass_in_any_place_gets_its_own_dispatch(name):
    op, args = getattr(moetune, name), calls()[name]
    expected = as_tuple(op(*args))[0]
    for index, value in enumerate(args):
        if isinstance(value, torch.Tensor):
            wrapped = TwoTensor(value, value.clone())  # holds no memory of its own
            got = as_tuple(op(*args[:index], wrapped, *args[index + 1 :]))[0]
            assert torch.equal(got.a, expected)
            assert torch.equal(got.b, expected)


def test_a_bad_scale_is_named_as_the_caller_spells_it():
    x = Layer.random(shape=Shape(2, 2, 128, 128, "fp16"))
    (w_up, up_scale), (w_down, down_scale) = map(BLOCK_FP8.quantize, (x.w_up, x.w_down))
    scales = {"w_gate_up_scale": up_scale, "w_down_scale": down_scale}
    for name in scales:
        for bad in (None, scales[name][:1]):
            with pytest.raises(InputError, match=name):
                moetune.fused_experts(x.hidden, w_up, w_down, *x.args[3:], **scales | {name: bad})


def test_tracers_and_meta_tensors_see_the_operator():
    x = Layer.random()
    graph = make_fx(lambda *args: moetune.fused_experts(*args))(*x.args)
    other = Layer.random(seed=1)
    other.assert_right(graph(*other.args))
    assert moetune.fused_experts(*(t.to("meta") for t in x.args)).shape == x.hidden.shape


@pytest.mark.gpu
def test_graph_replays_with_changed_routing():
    x = Layer.random()
    moetune.warmup(x.w_up, x.w_down, 2, 8)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        whole = moetune.fused_moe(x.hidden, x.gating, x.w_up, x.w_down, 2)
        given = moetune.fused_experts(*x.args)
    for seed in (1, 2):
        other = Layer.random(seed=seed)
        for name in ("hidden", "gating", "weights", "ids"):
            getattr(x, name).copy_(getattr(other, name))
        graph.replay()
        x.assert_right(whole)
        x.assert_right(given)
    x.ids.fill_(-1)
    graph.replay()
    assert not given.any()


@pytest.mark.gpu
def test_forward_makes_no_host_sync():
    x = Layer.random()
    moetune.warmup(x.w_up, x.w_down, 2, 8)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = moetune.fused_moe(x.hidden, x.gating, x.w_up, x.w_down, 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    x.assert_right(out)
