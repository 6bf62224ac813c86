"""`configure(batch_invariant=True)`, through the public functions."""

from dataclasses import replace

import pytest
import torch

import moetune
from moetune.errors import InputError
from moetune.runtime import warm_layer
from tests.runtime.layers import SHAPE, Layer, config, entry, write

TOP_3 = replace(SHAPE, top_k=3)


@pytest.fixture
def table(tmp_path):
    """One token has the direct kernels, and eight have a split."""
    rows = {1: config(stages=1, block_m=1), 8: config() | {"up_splits": 2}}
    return write(tmp_path / "t.json", *(entry(tokens, rows[tokens], TOP_3) for tokens in rows))


def whole_layer(x, rows=slice(None)):
    return moetune.fused_moe(x.hidden[rows], x.gating[rows], x.w_up, x.w_down, 3)


@pytest.mark.parametrize("invariant", [True, False])
def test_a_token_has_the_same_bits_alone_only_if_that_is_asked_for(table, invariant):
    moetune.configure(table, batch_invariant=invariant)
    x = Layer.random(shape=TOP_3)
    together = whole_layer(x)
    x.assert_right(together)
    alone = torch.cat([whole_layer(x, slice(token, token + 1)) for token in range(8)])
    assert torch.equal(alone, together) == invariant


def test_experts_and_a_given_config_have_those_bits_too(table):
    moetune.configure(table, batch_invariant=True)
    x = Layer.random(shape=TOP_3)
    experts, routes = moetune.Experts("fp16", x.w_up, x.w_down), moetune.fused_topk(x.gating, 3)
    scatter = config() | {"down_scatter": 1}
    assert torch.equal(experts(x.hidden, *routes, config=scatter), whole_layer(x))


def test_training_gives_the_bits_of_inference_and_the_usual_gradient(table):
    x, found = Layer.random(shape=TOP_3), {}
    x.w_up.requires_grad_()
    for invariant in (False, True):
        moetune.configure(table, batch_invariant=invariant)
        out = whole_layer(x)
        [found[invariant]] = torch.autograd.grad(out, x.w_up, torch.ones_like(out))
    with torch.no_grad():
        assert torch.equal(whole_layer(x, slice(1)), out[:1])
        assert torch.equal(whole_layer(x), out)
    assert torch.equal(found[True], found[False])


def test_explain_and_warmup_follow_it(table, monkeypatch):
    moetune.configure(table, batch_invariant=True)
    x, kernels, launches = Layer.random(1, TOP_3), set(), warm_layer.layer_launches

    def record(*args):
        listed = launches(*args)
        kernels.update(launch.kernel.fn.__name__ for launch in listed)
        return listed

    monkeypatch.setattr(warm_layer, "layer_launches", record)
    moetune.warmup(x.w_up, x.w_down, 3, 1)
    assert {"grouped_gemm", "route_tokens"} <= kernels and "direct_up" not in kernels
    assert x.explain().config["up_block_m"] > 1
    assert "batch-invariant" in x.explain().reason


def test_it_refuses_an_unordered_sum_and_what_is_no_switch():
    with pytest.raises(InputError, match="needs a fixed order"):
        moetune.configure(deterministic=False, batch_invariant=True)
    with pytest.raises(InputError, match="batch_invariant must be True or False, not 'yes'"):
        moetune.configure(batch_invariant="yes")
