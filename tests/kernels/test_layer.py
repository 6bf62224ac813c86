import pytest
import torch

from moetune.errors import IllegalConfigError, InputError
from moetune.kernels.layer import fused_experts
from moetune.ops import reference
from moetune.spec import ACTIVATIONS
from tests.kernels.cases import (
    DEVICE,
    GEMMS,
    GPU,
    HALF,
    among_nans,
    assert_close,
    assert_replays_with_changed_routing,
    case,
    gemm_config,
    layer_config,
    layer_inputs,
    named,
    shuffled_ids,
    sizes_around_tile_edges,
)

PATHS = [("pointer", 0), ("tma-swap", 1), ("specialized", 0), ("direct", 0), ("split", 1)]
PATH_CASES = [case(*path) for path in PATHS]


def check(inputs, config, **options):
    out = fused_experts(*inputs, config, **options)
    assert_close(out, reference.fused_experts(*inputs, **options))
    return out


def test_the_reference_is_the_textbook_layer():
    hidden, w_up, w_down, weights, ids = inputs = layer_inputs(5, 4, 2, 8, 6, torch.float32)
    gate, up = torch.einsum("th,tkfh->tkf", hidden, w_up[ids]).chunk(2, -1)
    expected = torch.einsum("tkf,tkhf,tk->th", gate * gate.sigmoid() * up, w_down[ids], weights)
    torch.testing.assert_close(reference.fused_experts(*inputs), expected)


def test_one_bad_row_or_value_fails_the_check():
    expected = torch.randn(4096, 64)
    out = expected.clone()
    out[77] = 0
    assert reference.output_error(out, expected) == pytest.approx(1)
    out[78, 3] = torch.nan
    assert reference.output_error(out, expected) == float("inf")


@pytest.mark.parametrize("name", named(*GEMMS))
@pytest.mark.parametrize(("hidden", "ffn"), [(96, 96), (704, 352) if GPU else (288, 160)])
def test_tiles_that_overhang_read_nothing_beyond_their_rows(name, hidden, ffn):
    inputs = layer_inputs(37, 3, 2, hidden, ffn)
    inputs[:3] = map(among_nans, inputs[:3])
    check(inputs, layer_config(name))


@pytest.mark.parametrize("name", named(*GEMMS))
def test_every_group_size_around_a_tile_edge(name):
    sizes = sizes_around_tile_edges(gemm_config(name).block_m)
    inputs = layer_inputs(sum(sizes), len(sizes), 1, 128, 64)
    inputs[4] = shuffled_ids(sizes, 1)
    check(inputs, layer_config(name))


@pytest.mark.parametrize("name", [name for name, gemm in GEMMS.items() if gemm.specialized])
def test_a_specialized_config_runs_wherever_it_is_legal(name):
    """In the interpreter, that is on the portable kernel."""
    check(layer_inputs(5, 2, 2, 128, 64), layer_config(name))


@pytest.mark.parametrize("name", named("pointer-swap", "tma", "specialized", "split"))
def test_sizes_and_strides_that_tma_cannot_serve(name):
    check(layer_inputs(19, 5, 3, 63, 33), layer_config(name))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["tma-swap", "direct"])
def test_dtypes(dtype, name):
    assert check(layer_inputs(9, 4, 2, 64, 64, dtype), layer_config(name)).dtype == dtype


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("name", named("tma-swap", "specialized-swap", "direct", "split"))
def test_activations(activation, name):
    inputs = layer_inputs(9, 4, 2, 64, 96, torch.float16, not activation.endswith("_no_mul"))
    check(inputs, layer_config(name), activation=activation)


@pytest.mark.parametrize(("name", "inline"), PATH_CASES)
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
def test_ids_outside_the_experts_add_exactly_zero(name, inline, id_dtype):
    hidden, _, _, weights, _ = inputs = layer_inputs(12, 4, 2, 64, 64)
    ids = inputs[4] = inputs[4].to(id_dtype)
    ids[0, 1], ids[1, 0], ids[2] = -1, 4, -1
    ids[3] = 2**32 + 1 if id_dtype == torch.int64 else -7
    hidden[2:4], weights[2:4], weights[0, 1] = torch.nan, torch.inf, torch.nan
    assert not check(inputs, layer_config(name, inline))[2:4].any()
    ids[:] = -1
    assert not fused_experts(*inputs, layer_config(name, inline)).any()


@pytest.mark.parametrize(("name", "inline"), PATH_CASES)
def test_repeated_ids_on_one_expert(name, inline):
    inputs = layer_inputs(32, 4, 2, 64, 64)
    inputs[4][:] = 3
    check(inputs, layer_config(name, inline))


@pytest.mark.parametrize("tokens", [1, 2, 7, 21, 22])
def test_inline_scheduling_up_to_its_limit_and_past_it(tokens):
    check(layer_inputs(tokens, 5, 3, 64, 64), layer_config(inline=1))


@pytest.mark.parametrize(("name", "inline"), PATH_CASES)
def test_expert_parallel_ranks_sum_to_the_whole_layer(name, inline):
    hidden, w_up, w_down, weights, ids = inputs = layer_inputs(11, 8, 2, 64, 64)
    total = 0
    for first in (0, 4):
        expert_map = torch.full((8,), -1, dtype=torch.int32, device=DEVICE)
        expert_map[first : first + 4] = torch.arange(4)
        shard = [hidden, w_up[first : first + 4], w_down[first : first + 4], weights, ids]
        total += fused_experts(*shard, layer_config(name, inline), expert_map=expert_map).float()
    assert_close(total.to(HALF), reference.fused_experts(*inputs))


@pytest.mark.parametrize("name", named("tma", "specialized", "direct"))
def test_transposed_sliced_and_expanded_views(name):
    hidden, w_up, w_down, weights, ids = layer_inputs(20, 4, 4, 64, 64)
    views = [hidden.T.contiguous().T[::2], w_up.mT.contiguous().mT, w_down.mT.contiguous().mT]
    check([*views, weights[::2, 1:3], ids[1::2, ::2]], layer_config(name))
    shared = [hidden[:1].expand(20, -1), w_up[:1].expand(4, -1, -1), w_down[:1].expand(4, -1, -1)]
    check([*shared, weights, ids], layer_config(name))


@pytest.mark.parametrize(
    ("block", "threads"), [pytest.param(32, 64, marks=pytest.mark.slow), (256, 512)]
)
def test_scheduler_sizes_with_a_counting_pass(block, threads):
    check(layer_inputs(275, 9, 8, 16, 16), layer_config("tma", 0, block, threads))


def test_an_empty_batch():
    assert fused_experts(*layer_inputs(0, 4, 2, 64, 64), layer_config()).shape == (0, 64)


@pytest.mark.parametrize(
    ("up", "down"), [("direct", "tma-swap"), ("tma-swap", "direct"), ("split", "direct")]
)
@pytest.mark.parametrize("inline", [0, 1])
def test_a_direct_gemm_beside_a_tiled_one(up, down, inline):
    inputs = layer_inputs(5, 4, 3, 200, 40)
    inputs[4][1, 1] = -1
    check(inputs, layer_config(up, inline, down=down))


@pytest.mark.parametrize("top_k", [1, 3, 11])
def test_direct_gemms_read_nothing_beyond_their_rows(top_k):
    inputs = layer_inputs(2, 12, top_k, 150, 133)
    inputs[:3] = map(among_nans, inputs[:3])
    check(inputs, layer_config("direct"))


@pytest.mark.parametrize("name", named("pointer-swap", "specialized-swap"))
def test_experts_of_several_bands_of_tiles(name):
    height = gemm_config(name).block_m
    sizes = torch.tensor([16 * height + 1, 0, 3, 35 * height - 5])
    inputs = layer_inputs(int(sizes.sum()), 4, 1, 64, 72)
    inputs[4] = torch.arange(4).repeat_interleave(sizes)[:, None].int().to(DEVICE)
    check(inputs, layer_config(name))


@pytest.mark.gpu
@pytest.mark.parametrize("name", named("tma", "specialized"))
@pytest.mark.parametrize(("hidden", "top_k"), [(64, 2), (96, 2), (1088, 11), (2048, 8)])
def test_cache_hints_change_no_value(name, hidden, top_k):
    inputs = layer_inputs(3001, 16, top_k, hidden, 64)
    inputs[4][::7, 0] = -1
    before = inputs[0].clone()
    assert torch.equal(check(inputs, layer_config(name, pin=1)), check(inputs, layer_config(name)))
    assert torch.equal(inputs[0], before)


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x[None], "hidden must have shape"),
        (0, lambda x: x.double(), "hidden must be"),
        (0, lambda x: x._neg_view(), "lazily negated"),
        (1, lambda x: x[:, :-2], "w_gate_up must have shape"),
        (2, lambda x: x.float(), "w_down must be"),
        (2, lambda x: x.to("meta"), "w_down is on meta"),
        (3, lambda x: x[:, :1], "topk_weights must have shape"),
        (4, lambda x: x.float(), "topk_ids must be"),
        (4, lambda x: x.tolist(), "topk_ids must be a tensor"),
    ],
)
def test_bad_tensors_are_named(index, change, message):
    inputs = layer_inputs(3, 4, 2, 64, 32)
    inputs[index] = change(inputs[index])
    with pytest.raises(InputError, match=message):
        fused_experts(*inputs, layer_config())


@pytest.mark.parametrize(
    "change",
    [
        {"up_block_m": 48}, {"down_stages": 16}, {"up_warps": 3}, {"BLOCK_SIZE_M": 16},
        {"up_block_m": 1}, {"sched_pin": 2}, {"sched_quantize": 2}, {"up_scatter": 1},
        {"up_splits": 0}, {"up_splits": 3}, {"down_splits": 2, "down_scatter": 1},
        {"down_overlap": 1},
    ],
)  # fmt: skip
def test_illegal_configs_are_refused(change):
    with pytest.raises(IllegalConfigError):
        fused_experts(*layer_inputs(3, 4, 2, 64, 32), layer_config() | change)


@pytest.mark.gpu
def test_cpu_tensors_are_refused_without_the_interpreter():
    with pytest.raises(InputError, match="TRITON_INTERPRET"):
        fused_experts(*(x.cpu() for x in layer_inputs(3, 4, 2, 64, 32)), layer_config())


@pytest.mark.gpu
@pytest.mark.parametrize("name", named(*GEMMS))
def test_a_layer_of_many_waves_is_right_and_repeats_bit_for_bit(name):
    inputs = layer_inputs(2000, 32, 4, 1024, 512)
    first = check(inputs, layer_config(name))
    for _ in range(5):
        assert torch.equal(fused_experts(*inputs, layer_config(name)), first)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "inline"), PATH_CASES)
def test_a_graph_replays_with_changed_routing(name, inline):
    inputs, config = layer_inputs(32, 4, 2, 64, 64), layer_config(name, inline)
    assert_replays_with_changed_routing(inputs, config)


@pytest.mark.gpu
def test_the_last_expert_of_weights_past_2_31_elements():
    hidden, last_up, last_down, weights, ids = layer_inputs(5, 1, 1, 4096, 8320)
    w_up, w_down = (w.new_empty(65, *w.shape[1:]) for w in (last_up, last_down))
    w_up[64:], w_down[64:] = last_up, last_down
    assert w_down[:64].numel() > 2**31
    expected = reference.fused_experts(hidden, last_up, last_down, weights, ids)
    for path in PATHS:
        out = fused_experts(hidden, w_up, w_down, weights, ids + 64, layer_config(*path))
        assert_close(out, expected)


@pytest.mark.gpu
def test_activations_past_2_31_elements():
    few = layer_inputs(64, 2, 1, 8192, 64)
    tokens = 2**31 // 8192 + 64
    hidden, weights = few[0].new_zeros(tokens, 8192), few[3].new_zeros(tokens, 1)
    ids = few[4].new_zeros(tokens, 1)
    hidden[-64:], weights[-64:], ids[-64:] = few[0], few[3], few[4]
    for name in ("pointer", "tma", "specialized"):
        out = fused_experts(hidden, *few[1:3], weights, ids, layer_config(name))
        assert_close(out[-64:], reference.fused_experts(*few))
        del out
