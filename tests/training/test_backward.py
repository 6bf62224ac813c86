"""The layer's two training passes, on explicit configs, on memory that starts as NaN."""

import pytest
import torch

from moetune.errors import IllegalConfigError, InputError
from moetune.kernels.launcher import listing_launches
from moetune.kernels.layer import fused_experts
from moetune.kernels.training.outer import grouped_mm_over_rows
from moetune.spec import ACTIVATIONS, CLAMPED_SWIGLUS, is_gated
from tests.kernels.cases import (
    DEVICE,
    GPU,
    HALF,
    HOPPER,
    among_nans,
    layer_config,
    layer_inputs,
    randn,
    shuffled_ids,
    sizes_around_tile_edges,
)
from tests.training.gradients import (
    OUTERS,
    assert_gradient,
    assert_gradients,
    backward_config,
    from_kernels,
    from_reference,
)

hopper = [pytest.mark.gpu, pytest.mark.skipif(GPU and not HOPPER, reason="needs a Hopper GPU")]
FUSED = "specialized", {"gemm": "overlap", "outer": "wide", "fuse": 1}
PAIRED = "paired", {"gemm": "paired", "outer": "wide", "fuse": 1}


def on_hopper(name, *values):
    return pytest.param(*values, marks=hopper, id=name)


def check(inputs, biases=(None, None), configs=None, **options):
    grad = randn(*inputs[0].shape, dtype=inputs[0].dtype)
    found = from_kernels(inputs, grad, biases, configs, **options)
    assert_gradients(found, from_reference(inputs, grad, biases, **options))


def new_biases(inputs):
    return [randn(*w.shape[:2], dtype=w.dtype, scale=0.5) for w in inputs[1:3]]


@pytest.mark.parametrize(
    ("up", "config", "ffn"),
    [
        pytest.param("tma", {"gemm": "tma"}, 48, id="tma"),
        pytest.param("split", {"gemm": "pointer-persistent"}, 24, id="pointer"),
        on_hopper("fused", *FUSED, 512),
        on_hopper("fused-past-the-edge", *FUSED, 384),
        on_hopper("fused-backward-only", *FUSED, 96),
        on_hopper("fused-128", "specialized", FUSED[1] | {"block_m": 128}, 256),
        on_hopper("paired", *PAIRED, 384),
        on_hopper("paired-past-the-edge", *PAIRED, 208),
        on_hopper("unfused", "specialized-swap", {"gemm": "overlap", "outer": "wide-short"}, 320),
        on_hopper("narrow", "deep", {"gemm": "specialized-swap", "outer": "square"}, 192),
    ],
)
def test_experts_of_every_size(up, config, ffn):
    sizes = sizes_around_tile_edges(160 if GPU else 32)
    ids = shuffled_ids(sizes, 3)
    ids[1, 0], ids[2] = -1, len(sizes)
    inputs = [*layer_inputs(len(ids), len(sizes), 3, 448 if GPU else 32, ffn)[:4], ids]
    check(inputs, configs=(layer_config(up, down="tma"), backward_config(**config)), scale=2.5)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, *CLAMPED_SWIGLUS])
def test_every_activation_with_biases(activation):
    inputs = layer_inputs(6, 2, 2, 17, 19, torch.float32, is_gated(activation))
    limit = 0.8 if activation in (*CLAMPED_SWIGLUS, "gelu") else None
    check(inputs, new_biases(inputs), activation=activation, limit=limit)


@pytest.mark.parametrize("activation", [on_hopper(n, n) for n in ("gelu_tanh", "swiglu_oai")])
def test_the_fused_epilogues_take_other_activations_and_fp16(activation):
    inputs = layer_inputs(300, 4, 2, 128, 256, torch.float16)
    configs = layer_config(FUSED[0]), backward_config(**FUSED[1])
    check(inputs, configs=configs, activation=activation)


@pytest.mark.parametrize("tokens", [on_hopper("", 300)])
def test_biases_on_the_tiles_that_fuse(tokens):
    inputs = layer_inputs(tokens, 4, 2, 128, 256)
    check(inputs, new_biases(inputs), (layer_config(FUSED[0]), backward_config(**FUSED[1])))


@pytest.mark.parametrize("configs", [None, on_hopper("hopper", FUSED)])
def test_weights_as_gpt_oss_holds_them(configs):
    configs = configs and (layer_config(configs[0]), backward_config(**configs[1]))
    inputs = layer_inputs(*((200, 3, 2, 192, 128) if GPU else (9, 3, 2, 32, 24)), torch.float16)
    biases, grad = new_biases(inputs), randn(*inputs[0].shape, dtype=torch.float16)
    expected = from_reference(inputs, grad, biases, activation="swiglu_oai")

    def interleave(x):
        return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)

    inputs[1], inputs[2] = (w.mT.contiguous().mT for w in (interleave(inputs[1]), inputs[2]))
    biases[0], expected[2], expected[5] = map(interleave, (biases[0], expected[2], expected[5]))
    found = from_kernels(inputs, grad, biases, configs, activation="swiglu_oai", interleaved=True)
    assert_gradients(found, expected)
    assert [x.stride() for x in found[2:4]] == [w.stride() for w in inputs[1:3]]


@pytest.mark.parametrize(("up", "down", "inline"), [("direct", "direct", 0), ("tma", "tma", 1)])
def test_the_forward_pass_takes_decodes_configs(up, down, inline):
    inputs = layer_inputs(3, 4, 2, 32, 16)
    check(inputs, configs=(layer_config(up, inline, down=down), backward_config()))


def test_an_expert_map_repeated_ids_and_views():
    inputs = layer_inputs(7, 3, 3, 32, 16)
    inputs[:3] = map(among_nans, inputs[:3])
    inputs[4] = torch.randint(-1, 7, (7, 3), device=DEVICE)
    inputs[4][0] = 3
    expert_map = torch.tensor([2, -1, -1, 0, -1, 2], device=DEVICE)
    check(inputs, new_biases(inputs), expert_map=expert_map)


@pytest.mark.parametrize("configs", [None, on_hopper("hopper", FUSED)])
def test_garbage_reaches_only_the_experts_that_it_is_routed_to(configs):
    configs = configs and (layer_config(configs[0]), backward_config(**configs[1]))
    inputs = layer_inputs(*((300, 4, 2, 128, 256) if GPU else (9, 4, 2, 32, 16)))
    grad = randn(*inputs[0].shape)
    inputs[4][0], inputs[4][1] = -1, 1
    clean = from_kernels(inputs, grad, configs=configs)
    for tensor in (inputs[0], inputs[3], grad):
        tensor[:2] = torch.nan
    _, x_grad, up_grad, down_grad, weights_grad, *_ = from_kernels(inputs, grad, configs=configs)
    assert not x_grad[0].any()
    assert not weights_grad[0].any()
    assert torch.equal(x_grad[2:], clean[1][2:])
    for found, expected in ((up_grad, clean[2]), (down_grad, clean[3])):
        assert torch.equal(found[[0, 2, 3]], expected[[0, 2, 3]])
        assert found[1].isnan().all()


@pytest.mark.parametrize("tokens", [0, 4])
def test_with_no_route_every_gradient_is_zero(tokens):
    inputs = layer_inputs(tokens, 2, 2, 32, 16)
    inputs[4].fill_(-1)
    found = from_kernels(inputs, randn(tokens, 32), new_biases(inputs))
    assert [bool(x.any()) for x in found] == [False] * 7


def test_each_gradient_alone_is_the_same_and_costs_only_its_own_gemms():
    inputs = layer_inputs(4, 2, 2, 32, 16)
    args = inputs, randn(4, 32), new_biases(inputs)
    together = from_kernels(*args)
    for index, gemms in enumerate([(2, 0), (1, 1), (1, 1), (1, 0), (1, 0), (0, 0)]):
        assert torch.equal(from_kernels(*args, wanted=[index])[1 + index], together[1 + index])
        with listing_launches() as launches:
            from_kernels(*args, wanted=[index])
        names = [launch.kernel.__name__ for launch in launches]
        assert (names.count("grouped_gemm") - 2, names.count("grouped_outer")) == gemms


@pytest.mark.parametrize("name", ["portable", *(on_hopper(n, n) for n in list(OUTERS)[1:])])
def test_sums_over_groups_of_rows(name):
    sizes = [0, 1, 63, 64, 0, 65, *([31, 32, 33, 500, *range(100)] if GPU else [])]
    height, width = (272, 328) if GPU else (20, 70)
    a, b = randn(sum(sizes) + 5, height), randn(sum(sizes) + 5, width)
    a[-5:] = b[-5:] = torch.nan
    offs = torch.tensor(sizes, device=DEVICE).cumsum(0)
    pairs = zip(a[:-5].float().split(sizes), b[:-5].float().split(sizes), strict=True)
    expected = torch.stack([x.T @ y for x, y in pairs])
    assert_gradient(grouped_mm_over_rows(a.T, b, offs, OUTERS[name]), expected)


def test_bad_input_is_named():
    inputs = layer_inputs(4, 2, 2, 32, 16)
    with pytest.raises(InputError, match="the gradient must have shape"):
        from_kernels(inputs, randn(3, 32))
    for bad in ({"dup_block_k": 48}, {"dx_scatter": 1}, {"dact_fuse": 1}, {"colour": 1}):
        with pytest.raises(IllegalConfigError, match=next(iter(bad)).rpartition("_")[2]):
            from_kernels(inputs, randn(4, 32), configs=(layer_config(), backward_config() | bad))


@pytest.mark.parametrize("tokens", [on_hopper("", 3000)])
def test_hopper_repeats_bit_for_bit_and_its_forward_is_that_of_inference(tokens):
    inputs, grad = layer_inputs(tokens, 16, 4, 448, 512), randn(tokens, 448)
    configs = layer_config(FUSED[0]), backward_config(**FUSED[1])
    first = from_kernels(inputs, grad, configs=configs)[:5]
    assert_gradients(first, from_reference(inputs, grad)[:5])
    for _ in range(20):
        assert all(map(torch.equal, from_kernels(inputs, grad, configs=configs)[:5], first))
    assert torch.equal(first[0], fused_experts(*inputs, configs[0]))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("large", ["rows", "weights"])
@pytest.mark.parametrize("configs", [None, on_hopper("hopper", FUSED), on_hopper("paired", PAIRED)])
def test_tensors_past_two_to_the_31_elements(large, configs):
    """Only the last expert is compared, and its rows and weights lie past that."""
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")
    configs = configs and (layer_config(configs[0]), backward_config(**configs[1]))
    tokens, experts, width, ffn = (2**20 + 300, 2, 2048, 1024)
    if large == "weights":
        tokens, experts, ffn = 600, 514, 2048

    def normal(*size, std=1.0):
        return torch.empty(size, dtype=HALF, device=DEVICE).normal_(std=std)

    hidden, grad = normal(tokens, width), normal(tokens, width)
    w_up, w_down = normal(experts, 2 * ffn, width, std=0.02), normal(experts, width, ffn, std=0.02)
    weights = torch.rand(tokens, 1, device=DEVICE) + 0.1
    ids = torch.zeros(tokens, 1, dtype=torch.int32, device=DEVICE)
    ids[-200:] = experts - 1
    found = from_kernels([hidden, w_up, w_down, weights, ids], grad, configs=configs)
    last = [hidden[-200:], w_up[-1:], w_down[-1:], weights[-200:], ids[:200]]
    expected = from_reference(last, grad[-200:])[:5]
    assert_gradients([x[-len(y) :] for x, y in zip(found, expected, strict=False)], expected)
