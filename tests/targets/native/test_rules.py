import random
from itertools import product

import pytest

from moetune.errors import IllegalConfigError
from moetune.spec import Config, Shape, UnorderedShape
from moetune.spec.devices import CATALOGUE, cautious_device, find_device
from moetune.targets import get_target
from moetune.targets.native import layer_rules as rules
from moetune.targets.native.config import parse_layer_config
from moetune.targets.native.revision import source_revision
from moetune.weights import BUILT_IN

H100 = find_device("NVIDIA H100 80GB HBM3")
SHAPE = Shape(128, 8, 2048, 1024)


@pytest.mark.parametrize("device", [*CATALOGUE, cautious_device("new")], ids=lambda d: d.name)
def test_the_default_and_any_mix_of_choices_are_legal(device):
    rng = random.Random(device.name)
    for _ in range(40):
        experts = rng.choice([1, 8, 33, 256, 896])
        sizes = [rng.choice([1, 96, 704, 2880, 14336]) for _ in "HF"]
        dtype = rng.choice(["bf16", "fp8_block"])
        shape = Shape(experts, rng.randint(1, min(experts, 16)), *sizes, dtype)
        shape = rng.choice([shape, UnorderedShape.like(shape)])
        tokens = rng.choice([1, 3, 64, 1000, 65536])
        config = rules.default_config(device, shape, tokens)
        rules.check_config(config, device, shape)
        for choices in rules.search_space(device, shape, tokens).values():
            config |= rng.choice(choices)
        rules.check_config(config, device, shape)


@pytest.mark.parametrize("device", [*CATALOGUE, cautious_device("new")], ids=lambda d: d.name)
def test_every_format_has_a_legal_default_and_legal_choices(device):
    rng = random.Random(device.name)
    for weights, tokens in product(BUILT_IN, (1, 64, 4096)):
        shape = Shape(128, 8, 2048, rng.choice([256, 768]), weights.name)
        config = rules.default_config(device, shape, tokens)
        rules.check_config(config, device, shape)
        for choices in rules.search_space(device, shape, tokens).values():
            for choice in rng.sample(choices, min(len(choices), 8)):
                rules.check_config(config | choice, device, shape)


def test_a_hopper_config_is_refused_elsewhere():
    config = rules.default_config(H100, SHAPE, 4096)
    with pytest.raises(IllegalConfigError, match="Hopper"):
        rules.check_config(config, find_device("NVIDIA L40S"), SHAPE)


@pytest.mark.parametrize(
    ("shape", "allowed"),
    [
        (SHAPE, False),
        (UnorderedShape.like(SHAPE), True),
        (Shape(8, 2, 4096, 512), True),
        (Shape(2, 2, 4096, 512), False),  # also the key of a top-8 rank that holds two experts
    ],
)
def test_scatter_is_searched_and_legal_only_where_results_repeat_or_need_not(shape, allowed):
    assert any(c["down_scatter"] for c in rules.search_space(H100, shape, 4096)["down"]) == allowed
    config = rules.default_config(H100, shape, 4096) | {"down_scatter": 1, "down_overlap": 0}
    assert (get_target("native").why_illegal(config, H100, shape) is None) == allowed


def test_k_is_split_only_where_tiles_are_few():
    def choices(shape, tokens):
        return {choice["up_splits"] for choice in rules.search_space(H100, shape, tokens)["up"]}

    assert max(choices(Shape(8, 2, 7168, 256), 8)) > 1
    assert choices(SHAPE, 512) == {1}


def test_absent_switches_are_off_and_absent_sizes_are_named():
    fields = dict(rules.default_config(H100, SHAPE, 1))
    del fields["up_swap"]
    assert parse_layer_config(Config(fields)).up.swap == 0
    del fields["down_block_k"]
    with pytest.raises(IllegalConfigError, match="down_block_k"):
        parse_layer_config(Config(fields))


def test_the_revision_follows_behaviour_and_not_layout():
    original = source_revision(["def f(a):\n    return g(a, 1)\n"])
    reformatted = (
        '\n\ndef f(a):\n    """Doc."""\n    return g(\n        a,  # why\n        1,\n    )\n'
    )
    assert source_revision([reformatted]) == original
    assert source_revision(["def f(a):\n    return g(a, 0)\n"]) != original
