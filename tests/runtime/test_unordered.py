"""Only a caller who opts out of determinism gets the unordered layer's rows."""

from dataclasses import replace

import pytest

import moetune
from moetune.errors import InputError
from moetune.runtime.resolver import Resolver
from moetune.spec import Shape, UnorderedShape
from tests.runtime.layers import SHAPE, Layer, config, entry, write
from tests.samples import H100

ORDERED = replace(SHAPE, top_k=3)
UNORDERED = UnorderedShape.like(ORDERED)
SCATTER = config() | {"down_scatter": 1}


@pytest.mark.parametrize("name", ["t.db", "t.json", "t.csv"])
def test_each_caller_gets_its_own_row(tmp_path, launched, name):
    path = write(tmp_path / name, entry(8, config(3), ORDERED), entry(8, SCATTER, UNORDERED))
    x = Layer.random(shape=ORDERED)
    for options in ({}, {"deterministic": False}):
        moetune.configure(path, **options)
        x.assert_right(moetune.fused_experts(*x.args))
    assert launched == [config(3), SCATTER]


@pytest.mark.parametrize("shape", [UNORDERED, ORDERED], ids=["the only row", "a misfiled row"])
def test_a_deterministic_caller_never_scatters(tmp_path, shape):
    moetune.configure(write(tmp_path / "t.json", entry(8, SCATTER, shape)))
    found = Layer.random(shape=ORDERED).explain()
    assert (found.match, "down_scatter" in found.config) == ("default", False)


def test_with_no_row_of_its_own_prefill_scatters_and_decode_takes_the_ordered_row():
    resolver, shape = Resolver(), Shape(128, 8, 2048, 1024)
    decode, prefill = (resolver.resolve(H100, UnorderedShape.like(shape), t) for t in (16, 4096))
    assert (decode.match, decode.config) == ("exact", resolver.resolve(H100, shape, 16).config)
    assert (prefill.match, prefill.config["down_scatter"]) == ("default", 1)
    assert decode.miss.variant == prefill.miss.variant == "unordered"


def test_the_switch_must_be_a_bool():
    with pytest.raises(InputError, match="deterministic"):
        moetune.configure(deterministic="no")
