"""The public ops under autograd, autocast, checkpointing and torch.compile."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import moetune
from moetune.bench import train_peers
from moetune.errors import InputError
from moetune.ops import reference
from moetune.runtime import operators  # noqa: F401 (it registers torch.ops.moetune)
from moetune.spec import Shape
from moetune.weights import BLOCK_FP8
from tests.kernels.cases import DEVICE, GPU, HALF, layer_inputs, randn
from tests.runtime.layers import Layer
from tests.training.gradients import assert_gradient


def moe_reference(hidden, gating, w_up, w_down, *routing, **options):
    weights, ids = reference.fused_topk(gating, *routing, **options)
    return reference.fused_experts(hidden, w_up, w_down, weights, ids)


def grouped_mm_reference(a, b, offs=None):
    if b.ndim == 3:
        return reference.grouped_mm(a, b, offs)
    spans = [slice(*pair) for pair in zip([0, *offs.tolist()], offs.tolist(), strict=False)]
    if a.ndim == 2:
        return torch.stack([a[:, span] @ b[span] for span in spans])
    columns = [matrix @ b[:, span] for matrix, span in zip(a, spans, strict=True)]
    return torch.cat([*columns, b.new_zeros((a.shape[1], b.shape[1] - offs[-1]))], 1)


REFERENCES = {"fused_moe": moe_reference, "grouped_mm": grouped_mm_reference}


def calls():
    """By the op's name, and after a colon its form."""
    x, half = Layer.random(5), partial(randn, dtype=torch.float16)
    offs = torch.tensor([3, 3, 9], dtype=torch.int32, device=DEVICE)
    named_rows = torch.tensor([[0, 2], [2, 2], [-1, 4], [6, 0], [3, 0]], device=DEVICE)
    return {
        "fused_experts": x.args,
        "fused_moe": (x.hidden, x.gating.float(), x.w_up, x.w_down, 2),
        "grouped_mm:2d-3d": (half(11, 24), half(3, 24, 16), offs),
        "grouped_mm:transposed": (half(11, 24), half(3, 16, 24).mT, offs),
        "grouped_mm:3d-3d": (half(3, 4, 24), half(3, 24, 16)),
        "grouped_mm:2d-2d": (half(24, 11), half(11, 16), offs),
        "grouped_mm:3d-2d": (half(3, 16, 24), half(24, 11), offs),
        "fused_topk:softmax": (half(5, 20), 3),
        "fused_topk:softmax-renormalized": (half(5, 20), 3, "softmax", True),
        "fused_topk:sigmoid": (half(5, 20), 3, "sigmoid"),
        "fused_topk:sigmoid-renormalized": (half(5, 20), 3, "sigmoid", True),
        "permute": (x.hidden, x.ids - 1, 4),
        "unpermute": (half(6, 24), named_rows, x.weights, 0.5),
        "silu_and_mul": (half(3, 2, 40),),
    }


CALLS = list(calls())
ONE_OF_EACH = list({name.partition(":")[0]: name for name in CALLS}.values())


def first(result):
    return result[0] if isinstance(result, tuple) else result


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def as_leaves(args, dtype=None):
    return [x.detach().to(dtype or x.dtype).requires_grad_() if is_float(x) else x for x in args]


def gradients(function, args, dtype=None):
    """The result and the gradient of each float, for an incoming one that bf16 holds exactly."""
    leaves = as_leaves(args, dtype)
    out = first(function(*leaves))
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    out.backward(grad.to(out))
    return [out.detach(), *(x.grad for x in filter(is_float, leaves))]


def assert_same(found, expected):
    assert len(found) == len(expected)
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("call", CALLS)
def test_gradients_match_autograd_on_the_reference(call):
    name, args = call.partition(":")[0], calls()[call]
    found = gradients(getattr(moetune, name), args)
    expected = gradients(REFERENCES.get(name) or getattr(reference, name), args, torch.float32)
    assert [x.dtype for x in found[1:]] == [x.dtype for x in filter(is_float, args)]
    for one, other in zip(found, expected, strict=True):
        assert_gradient(one, other, torch.float16)


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_opcheck_with_gradients(call):
    operator = getattr(torch.ops.moetune, call.partition(":")[0]).default
    torch.library.opcheck(operator, as_leaves(calls()[call]))


@pytest.mark.slow
def test_opcheck_of_the_two_passes():
    x = Layer.random(5)
    biases = [randn(*w.shape[:2], dtype=torch.float16) for w in (x.w_up, x.w_down)]
    args = *x.args[:4], *biases, x.ids, None, "silu", None, False, 1.0, None, None
    torch.library.opcheck(torch.ops.moetune.experts_forward.default, as_leaves(args))
    out, z = torch.ops.moetune.experts_forward(*args)
    wanted = [True, False, True, True, False, True]
    torch.library.opcheck(torch.ops.moetune.experts_backward.default, (out, z, wanted, *args))


@pytest.mark.parametrize("call", ONE_OF_EACH)
def test_both_passes_compile_whole(call):
    op, args = getattr(moetune, call.partition(":")[0]), calls()[call]
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    assert_same(gradients(compiled, args), gradients(op, args))


@pytest.mark.slow
def test_inductor_trains_every_token_count_under_autocast():
    def block(hidden, router, w_up, w_down):
        with torch.autocast(DEVICE, torch.float16):
            return moetune.fused_moe(hidden, hidden @ router, w_up, w_down, 2) * 2

    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for tokens in (5, 9):
        x = Layer.random(tokens, dtype=torch.float32)
        args = x.hidden, torch.eye(64, 4, device=DEVICE), x.w_up, x.w_down
        for found, expected in zip(gradients(compiled, args), gradients(block, args), strict=True):
            assert_gradient(found, expected, torch.float16)


def test_the_inference_operator_itself_is_differentiable():
    args = calls()["fused_moe"]
    found = gradients(torch.ops.moetune.fused_moe, args)
    assert_same(found[1:], gradients(moetune.fused_moe, args)[1:])


@pytest.mark.parametrize("frozen", [False, True])
def test_the_layer_saves_only_the_tokens_and_the_preactivation(frozen):
    args, saved = as_leaves(Layer.random(5).args), []
    args[1].requires_grad_(not frozen)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        moetune.fused_experts(*args)
        with torch.no_grad():
            moetune.fused_experts(*args)
    z, *others = saved
    assert z.shape == (5 * 2, 2 * 32)
    assert [x.data_ptr() for x in others] == [x.data_ptr() for x in args[frozen:]]


def test_weights_may_move_between_the_passes():
    """As FSDP frees a gathered weight's storage and gathers it again."""
    args = Layer.random(5).args
    expected, leaves = gradients(moetune.fused_experts, args), as_leaves(args)

    def layer_then_move(*leaves):
        out = moetune.fused_experts(*leaves)
        for weight in leaves[1:3]:
            values, storage = weight.detach().clone(), weight.untyped_storage()
            weight.data.fill_(torch.nan)
            storage.resize_(2 * storage.nbytes())
            weight.data.copy_(values)
        return out

    assert_same(gradients(layer_then_move, leaves), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(reentrant):
    args = calls()["fused_moe"]
    found = gradients(partial(checkpoint, moetune.fused_moe, use_reentrant=reentrant), args)
    assert_same(found[1:], gradients(moetune.fused_moe, args)[1:])


def test_autocast_runs_fp32_master_weights_in_16_bits():
    args = Layer.random(5).args
    with torch.autocast(DEVICE, torch.float16):
        found = gradients(moetune.fused_experts, args, torch.float32)
        product = moetune.grouped_mm(args[0].float()[None], args[2][:1].float())
    assert [x.dtype for x in (product, *found)] == [torch.float16] * 2 + [torch.float32] * 4
    assert_same([x.float() for x in gradients(moetune.fused_experts, args)], found)


def test_the_module_trains_its_weights_and_biases():
    x = Layer.random(5)
    biases = [randn(*w.shape[:2], dtype=torch.float16) for w in (x.w_up, x.w_down)]

    def module(hidden, w_up, w_down, weights, up_bias, down_bias):
        experts = moetune.Experts("fp16", w_up, w_down, gate_up_bias=up_bias, down_bias=down_bias)
        return experts(hidden, weights, x.ids, scale=0.5, out=torch.empty_like(hidden))

    def plain(*args):
        return reference.fused_experts(
            *args[:4], x.ids, scale=0.5, up_bias=args[4], down_bias=args[5]
        )

    args = *x.args[:4], *biases
    for pair in zip(gradients(module, args), gradients(plain, args, torch.float32), strict=True):
        assert_gradient(*pair, torch.float16)


def test_the_bias_of_the_choice_gets_no_gradient():
    gating, bias = as_leaves([randn(5, 20), randn(20)], torch.float32)
    options = {"bias": bias, "groups": 4, "top_groups": 2}
    found = gradients(partial(moetune.fused_topk, **options), (gating, 3, "sigmoid", True))
    assert bias.grad is None
    expected = gradients(partial(reference.fused_topk, **options), (gating, 3, "sigmoid", True))
    assert_gradient(found[1], expected[1])


def test_an_empty_batch_gives_the_weights_zeros():
    x = Layer.random(0)
    found = gradients(moetune.fused_moe, (x.hidden, x.gating, x.w_up, x.w_down, 2))
    assert [x.shape for x in found[3:]] == [x.w_up.shape, x.w_down.shape]
    assert not any(gradient.any() for gradient in found)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_quantised_weights_run_and_only_their_gradient_is_refused(backend):
    x = Layer.random(2, Shape(2, 1, 128, 128, "fp16"))
    (w_up, up_scale), (w_down, down_scale) = map(BLOCK_FP8.quantize, (x.w_up, x.w_down))
    op = moetune.fused_experts
    op = torch.compile(op, fullgraph=True, backend=backend) if backend else op
    scales = {"w_gate_up_scale": up_scale, "w_down_scale": down_scale}
    out = op(x.hidden.requires_grad_(), w_up, w_down, x.weights, x.ids, **scales)
    with pytest.raises(NotImplementedError, match="fused_experts has no gradient with quantised"):
        out.sum().backward()
    with pytest.raises(InputError, match="w_down_scale is for FP8"):
        moetune.fused_experts(*x.args, **scales)


@pytest.mark.parametrize("call", ONE_OF_EACH)
def test_no_other_kind_of_gradient_is_silently_zero(call):
    name, (head, *rest) = call.partition(":")[0], calls()[call]
    op = getattr(moetune, name)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        op(forward_ad.make_dual(head, torch.ones_like(head)), *rest)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: first(op(x, *rest)).sum())(head)


def test_a_second_derivative_of_the_layer_is_refused():
    hidden, *rest = as_leaves(Layer.random(2).args)
    out = moetune.fused_experts(hidden, *rest)
    (grad,) = torch.autograd.grad(out.sum(), hidden, create_graph=True)
    with pytest.raises(NotImplementedError, match="experts_backward has no gradient"):
        grad.sum().backward()


def test_bad_input_is_named():
    x = Layer.random(2)
    with pytest.raises(InputError, match="gating must have shape"):
        moetune.fused_moe(x.hidden.requires_grad_(), x.gating[:, :3], x.w_up, x.w_down, 2)
    a, b, offs = calls()["grouped_mm:2d-2d"]
    with pytest.raises(InputError, match="a must have shape"):
        moetune.grouped_mm(a[:, 1:], b, offs)
    with pytest.raises(InputError, match="b must have shape"):
        moetune.grouped_mm(a[None], b[1:], offs[:1])


@pytest.mark.gpu
def test_both_passes_replay_in_a_graph_and_never_sync():
    args = as_leaves(layer_inputs(1024, 4, 2, 256, 256))
    grad = randn(1024, 256)

    def step():
        return torch.autograd.grad(moetune.fused_experts(*args), args[:4], grad)

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = step()
        for ids in (args[4].flip(0), torch.zeros_like(args[4]), args[4] - 1):
            args[4].copy_(ids)
            graph.replay()
            torch.cuda.set_sync_debug_mode("error")
            try:
                eager = step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert_same(replayed, eager)


@pytest.mark.gpu
@pytest.mark.skipif(GPU and torch.cuda.get_device_capability() < (9, 0), reason="torch needs sm_90")
@pytest.mark.parametrize(
    "sizes", [(3, 4, 2, 256, 256), (300, 64, 2, 256, 256), (1024, 4, 2, 256, 256)]
)
def test_each_gradient_is_as_exact_as_torchs(sizes):
    args = layer_inputs(*sizes, HALF)
    exact = gradients(reference.fused_experts, args, torch.float32)
    ours, theirs = (gradients(op, args) for op in (moetune.fused_experts, train_peers.torch_layer))
    for one, other, expected in zip(ours, theirs, exact, strict=True):
        if expected.numel() > 100:  # a few values' errors are chance
            assert (one - expected).norm() <= 1.1 * (other - expected).norm()
