import random

import pytest

from moetune.devices import CATALOGUE, cautious_device, find_device
from moetune.errors import IllegalConfigError
from moetune.kernels import rules
from moetune.kernels.config import parse_layer_config
from moetune.kernels.revision import source_revision
from moetune.spec import Config, Shape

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
        tokens = rng.choice([1, 3, 64, 1000, 65536])
        config = rules.default_config(device, shape, tokens)
        rules.check_config(config, device, shape)
        for choices in rules.search_space(device, shape, tokens).values():
            config |= rng.choice(choices)
        rules.check_config(config, device, shape)


def test_a_hopper_config_is_refused_elsewhere():
    config = rules.default_config(H100, SHAPE, 4096)
    with pytest.raises(IllegalConfigError, match="Hopper"):
        rules.check_config(config, find_device("NVIDIA L40S"), SHAPE)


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
