"""What every built-in target must do, for every op, variant and format that it takes."""

import random
from contextlib import suppress
from importlib.util import find_spec

import pytest

from moetune.errors import InputError
from moetune.ops import shape_of
from moetune.spec import Config, Key
from moetune.spec.devices import cautious_device, find_device
from moetune.targets import get_target

TARGETS = [get_target(name) for name in ("native", "vllm", "sglang")]
DEVICES = [find_device("NVIDIA H200"), find_device("AMD Instinct MI300X"), cautious_device("next")]
VARIANTS = ("", "unordered", "ep8", "ep8-unordered", "gnk", "gkn")  # one EP size stands for all


def problems():
    for target in TARGETS:
        for op, variants in target.ops.items():
            for variant in filter(VARIANTS.__contains__, variants):
                for dtype in target.dtypes:
                    key = Key("", 16, 1, 1024, 512, 1, dtype, op=op, variant=variant)
                    with suppress(InputError):  # an op need not exist in every format
                        name = "-".join(filter(None, (target.name, op, variant, dtype)))
                        yield pytest.param(target, shape_of(key), id=name)


every_problem = pytest.mark.parametrize(("target", "shape"), list(problems()))


@every_problem
def test_the_default_is_legal_and_brief_and_complete_invert(target, shape):
    target.check_shape(shape)
    for device in DEVICES:
        for tokens in (1, 100, 4096):
            default = target.default_config(device, shape, tokens)
            whole = target.complete(shape, default)
            target.check_config(default, device, shape)
            target.check_config(whole, device, shape)
            assert target.brief(shape, whole) == default
            assert set(whole) <= set(target.config_fields(device, shape))


@every_problem
def test_any_mix_of_choices_is_legal(target, shape):
    rng = random.Random(0)
    for device, tokens in zip(DEVICES, (2048, 64, 1), strict=True):
        space = target.search_space(device, shape, tokens)
        fields = [field for choices in space.values() for field in choices[0]]
        assert len(fields) == len(set(fields))
        config = target.complete(shape, target.default_config(device, shape, tokens))
        for _ in range(40):
            config |= rng.choice(rng.choice(list(space.values())))
            target.check_config(config, device, shape)
            assert target.complete(shape, target.brief(shape, config)) == config


@every_problem
def test_an_unknown_field_is_illegal_by_name(target, shape):
    config = target.default_config(DEVICES[0], shape, 8) | Config({"novel": 1})
    assert "novel" in target.why_illegal(config, DEVICES[0], shape)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_the_binding_exists_and_other_problems_are_refused_by_name(target):
    assert find_spec(target.binding)
    with pytest.raises(InputError, match=f"{target.name} target has no kernel for attention"):
        target.check_op("attention")
    with pytest.raises(InputError, match="no approximate variant"):
        target.check_op("experts", "approximate")
