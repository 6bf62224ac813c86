"""The ops that make up the layer in its staged form."""

from dataclasses import replace

import pytest
import torch

from moetune.errors import IllegalConfigError, InputError
from moetune.kernels.activation import silu_and_mul
from moetune.kernels.grouped_mm import grouped_mm
from moetune.kernels.permute import permute, unpermute
from moetune.kernels.schedule import schedule_tiles
from moetune.kernels.topk import fused_topk
from moetune.ops import reference
from tests.kernels.cases import (
    DEVICE,
    DIRECT,
    GEMMS,
    GPU,
    HALF,
    among_nans,
    assert_close,
    gemm_config,
    layer_inputs,
    named,
    randn,
)


def tensor(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def assert_equal(outputs, expected):
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("scoring", "renormalize"), [("softmax", 0), ("softmax", 1), ("sigmoid", 1)]
)
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (7, 7), (160, 6)])
def test_topk(scoring, renormalize, experts, top_k):
    gating = among_nans(randn(13, experts))
    arguments = gating, top_k, scoring, renormalize
    torch.testing.assert_close(fused_topk(*arguments), reference.fused_topk(*arguments))


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("groups", "top_groups"), [(1, 1), (6, 2)])
def test_topk_with_bias_and_groups(biased, groups, top_groups):
    gating = randn(21, 48, dtype=torch.float32)
    bias = randn(48, dtype=torch.float32) if biased else None
    options = {"bias": bias, "groups": groups, "top_groups": top_groups}
    expected = reference.fused_topk(gating, 5, "sigmoid", True, **options)
    torch.testing.assert_close(fused_topk(gating, 5, "sigmoid", True, **options), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_topk_breaks_ties_low_and_gives_distinct_ids_for_garbage():
    nan, inf = torch.nan, torch.inf
    rows = [[1, 2, 2, 1, 2], [-0.0, 0, -1, 0, 0], [nan] * 5, [-inf, -inf, 3, -inf, -inf]]
    _, ids = fused_topk(tensor(rows, torch.float32), 3)
    assert ids.tolist() == [[1, 2, 4], [0, 1, 3], [0, 1, 2], [2, 0, 1]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
def test_picked_scores_that_all_underflow_renormalise_to_zero(scoring):
    gating = tensor([[0, -200, -200, -200], [0, 1, 1, -200]], torch.float32)
    bias = tensor([0, 9, 8, 0], torch.float32)
    weights, ids = fused_topk(gating, 2, scoring, True, bias=bias)
    assert ids.tolist() == [[1, 2], [1, 2]]
    torch.testing.assert_close(weights, tensor([[0, 0], [0.5, 0.5]], torch.float32))


def test_topk_refuses_more_picks_than_experts():
    with pytest.raises(InputError, match="top_k"):
        fused_topk(randn(2, 4), 5)
    with pytest.raises(InputError, match="scoring"):
        fused_topk(randn(2, 4), 2, "tanh")


def test_permute_by_hand():
    hidden = tensor([[1.0], [2.0], [3.0]], torch.float32)
    rows, starts, sizes, offsets, position = permute(hidden, tensor([[2, 0], [-1, 2], [0, 0]]), 3)
    assert rows.flatten().tolist() == [1, 3, 3, 1, 2, 0]
    assert (starts.tolist(), sizes.tolist(), offsets.tolist()) == (
        [0, 3, 3],
        [3, 0, 2],
        [0, 3, 3, 5],
    )
    assert position.tolist() == [3, 0, -1, 4, 1, 2]


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "width"),
    [(0, 2, 4, 8), (1, 8, 384, 1100), (131, 3, 33, 63), (130, 17, 40, 8)],
)
def test_permute_is_a_stable_sort(tokens, top_k, experts, width):
    hidden = among_nans(randn(tokens, width))
    ids = torch.randint(-1, experts + 1, (tokens, top_k), device=DEVICE)
    assert_equal(permute(hidden, ids, experts), reference.permute(hidden, ids, experts))


def test_permute_with_an_expert_map():
    hidden, ids = randn(9, 8), torch.randint(-1, 6, (9, 2), device=DEVICE)
    options = {"expert_map": tensor([-1, 1, -1, 0, 2])}
    assert_equal(permute(hidden, ids, 3, **options), reference.permute(hidden, ids, 3, **options))


@pytest.mark.gpu
def test_permute_with_many_chunks():
    hidden, ids = randn(70_001, 8), torch.randint(-1, 256, (70_001, 8), device=DEVICE)
    assert_equal(permute(hidden, ids, 256), reference.permute(hidden, ids, 256))


def test_unpermute_never_reads_a_missing_row():
    rows, weights = among_nans(randn(20, 1100)), torch.rand(7, 3, device=DEVICE)
    index = torch.randint(1, 20, (21,), device=DEVICE)
    rows[0], index[4], index[8], weights[1, 1] = torch.nan, -1, 20, torch.nan
    assert_close(
        unpermute(rows, index, weights, 2.5), reference.unpermute(rows, index, weights, 2.5)
    )


@pytest.mark.parametrize("block_m", [1, 16, 48])
def test_schedule_tiles(block_m):
    offsets = tensor([0, 0, 16, 33, 33, 130, 131], torch.int64)
    assert_equal(
        schedule_tiles(offsets, 140, block_m), reference.schedule_tiles(offsets, 140, block_m)
    )


@pytest.mark.parametrize("shape", [(5, 66), (2, 3, 2100)])
def test_silu_and_mul(shape):
    x = among_nans(randn(*shape, scale=4))
    assert_close(silu_and_mul(x), reference.silu_and_mul(x))


def test_empty_batches():
    assert silu_and_mul(randn(0, 8)).shape == (0, 4)
    assert [x.shape for x in fused_topk(randn(0, 8), 2)] == [(0, 2), (0, 2)]
    assert unpermute(randn(0, 8), tensor([]), randn(0, 2)).shape == (0, 8)
    assert grouped_mm(randn(0, 8), randn(2, 8, 4), tensor([0, 0]), GEMMS["tma"]).shape == (0, 4)
    assert not grouped_mm(randn(224, 0), randn(2, 0, 4), tensor([9, 224]), GEMMS["tma"]).any()


@pytest.mark.parametrize("name", named(*GEMMS))
@pytest.mark.parametrize("k_major", [False, True])
@pytest.mark.parametrize("k", [96, 128] if GPU else [96])  # only whole steps suit every kernel
def test_grouped_mm_with_ragged_and_empty_groups(name, k_major, k):
    config = gemm_config(name)
    height, n = (160, 352) if GPU else (config.block_m, config.block_n + 24)
    offs = tensor([height + 2, 0, 1, height - 7, 0, height // 2 + 3]).cumsum(0).int()
    used = int(offs[-1])
    a = among_nans(randn(used + 17, k))
    b = among_nans(randn(6, n, k)).mT if k_major else among_nans(randn(6, k, n))
    a[used:] = torch.nan
    out = grouped_mm(a, b, offs, config)
    assert_close(out, reference.grouped_mm(a, b, offs))
    assert not out[used:].any()


@pytest.mark.parametrize("name", named("pointer", "specialized"))
def test_grouped_mm_with_equal_groups(name):
    a, b = randn(3, 131, 64), randn(3, 40, 64).mT
    assert_close(grouped_mm(a, b, None, gemm_config(name)), reference.grouped_mm(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("name", named("specialized", "overlap", "deep"))
@pytest.mark.parametrize("rows", [128, 300, 512, 1500])
def test_grouped_mm_with_many_waves_of_equal_groups(name, rows):
    a, b = randn(24, rows, 320), randn(24, 2000, 320).mT
    assert_close(grouped_mm(a, b, None, gemm_config(name)), reference.grouped_mm(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k", "dtype"), [(2001, 64, HALF), (1024, 1280, torch.float16)])
def test_an_overlapped_epilogue_changes_no_value_on_tiles_of_changing_size(n, k, dtype):
    offs = torch.randint(60, 300, (200,), device=DEVICE).cumsum(0)
    a, b = randn(int(offs[-1]) + 999, k, dtype=dtype), randn(200, n, k, dtype=dtype).mT
    out = grouped_mm(a, b, offs, gemm_config("overlap"))
    assert_close(out, reference.grouped_mm(a, b, offs))
    assert torch.equal(out, grouped_mm(a, b, offs, gemm_config("specialized")))


def test_a_split_with_more_parts_than_steps():
    a, b = randn(2, 5, 40), randn(2, 40, 24)
    config = replace(GEMMS["split"], splits=16)
    assert_close(grouped_mm(a, b, None, config), reference.grouped_mm(a, b))


def test_grouped_mm_refuses_the_layers_direct_config():
    with pytest.raises(IllegalConfigError, match="block_m"):
        grouped_mm(randn(2, 4, 8), randn(2, 8, 4), None, DIRECT)


def test_grouped_mm_stays_in_bounds_whatever_the_offsets():
    a, b = randn(40, 32), randn(4, 32, 32)
    out = grouped_mm(a, b, tensor([-5, 30, 10, 2**30]), GEMMS["pointer"])
    assert_close(out, reference.grouped_mm(a, b, tensor([0, 30, 30, 40])))


def test_the_stages_compose_to_the_layer():
    hidden, w_up, w_down, weights, ids = inputs = layer_inputs(23, 5, 2, 64, 48)
    rows, _, _, offsets, position = permute(hidden, ids, 5)
    rows = silu_and_mul(grouped_mm(rows, w_up.mT, offsets[1:], GEMMS["tma"]))
    rows = grouped_mm(rows, w_down.mT, offsets[1:], GEMMS["tma"])
    assert_close(unpermute(rows, position, weights), reference.fused_experts(*inputs))
