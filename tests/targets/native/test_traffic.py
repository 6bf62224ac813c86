"""Where the default rule and the search set the switches that spare memory traffic."""

import pytest

from moetune.errors import IllegalConfigError
from moetune.spec import GemmShape, Shape
from moetune.spec.devices import find_device
from moetune.targets.native import grouped_mm_rules
from moetune.targets.native import layer_rules as rules
from moetune.targets.native.config import parse_layer_config
from moetune.targets.native.limits import can_route, checked_layer_config
from moetune.targets.native.resources import programs_per_sm

H100, A100 = map(find_device, ("NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"))
DEEPSEEK, QWEN = Shape(256, 8, 7168, 256), Shape(128, 8, 2048, 768)
SWITCHES = ("sched_ragged", "up_prefetch", "up_paced", "down_prefetch", "down_compact")


@pytest.mark.parametrize(
    ("shape", "tokens", "expected"),
    [
        (DEEPSEEK, 16, set()),
        (DEEPSEEK, 4096, {"up_prefetch", "up_paced", "down_compact"}),
        (DEEPSEEK, 16384, {"sched_ragged", "down_compact"}),
        (Shape(256, 8, 7168, 256, "fp8_block"), 4096, {"up_prefetch", "down_compact"}),
        (Shape(128, 8, 2048, 768, "fp8_block"), 4096, {"sched_ragged", "down_compact"}),
        (Shape(128, 8, 2048, 768, "fp16"), 2048, {"up_prefetch", "down_prefetch"}),
        (Shape(8, 2, 4096, 14336), 512, {"up_prefetch", "down_prefetch"}),
        (Shape(384, 8, 7168, 256, "int4_g32"), 4096, {"down_compact"}),
    ],
)
def test_the_default_rule_sets_them_where_they_were_seen_to_pay(shape, tokens, expected):
    config = rules.default_config(H100, shape, tokens)
    assert {name for name in SWITCHES if config[name]} == expected
    assert checked_layer_config(config, H100, shape.weights) == parse_layer_config(config)
    assert not any(rules.default_config(A100, shape, tokens)[name] for name in SWITCHES)


@pytest.mark.parametrize(
    ("tokens", "name"), [*((4096, name) for name in SWITCHES[1:]), (16384, SWITCHES[0])]
)
def test_the_search_has_the_hopper_kernel_with_and_without_each(tokens, name):
    part = name.partition("_")[0]
    choices = rules.search_space(H100, DEEPSEEK, tokens)[part]
    assert {one[name] for one in choices if one.get(f"{part}_specialized", 1)} == {0, 1}


def test_the_search_has_the_paced_default_without_its_pace():
    default = rules.default_config(H100, DEEPSEEK, 4096)
    choices = [default | up for up in rules.search_space(H100, DEEPSEEK, 4096)["up"]]
    assert default["up_paced"]
    assert default | {"up_paced": 0} in choices


@pytest.mark.parametrize("name", SWITCHES)
@pytest.mark.parametrize("tokens", [1, 16, 4096])
def test_a_value_other_than_0_or_1_is_refused_whatever_the_kernel(tokens, name):
    with pytest.raises(IllegalConfigError, match="must be 0 or 1"):
        rules.check_config(rules.default_config(H100, QWEN, tokens) | {name: 2}, H100, QWEN)


@pytest.mark.parametrize(
    "changes",
    [
        {"down_scatter": 1},
        {"down_stages": 8},
        {"down_specialized": 0, "down_block_m": 64, "down_stages": 3},
    ],
)
def test_a_program_may_change_a_field_without_knowing_of_them(changes):
    config = rules.default_config(H100, QWEN, 512)
    assert config["down_compact"]
    assert not checked_layer_config(config | changes, H100, QWEN.weights).down.compact


@pytest.mark.parametrize("name", ["up_compact", "down_paced", "up_merged", "up_held"])
def test_a_switch_of_the_other_gemm_is_refused(name):
    with pytest.raises(IllegalConfigError, match="only a layer's"):
        rules.check_config(rules.default_config(H100, QWEN, 2048) | {name: 1}, H100, QWEN)


@pytest.mark.parametrize(("layout", "expected"), [("GNK", 1), ("GKN", 0)])
def test_a_bare_gemm_prefetches_weights_that_lie_along_k(layout, expected):
    shape = GemmShape.of(64, 2048, 2048, layout=layout)
    assert grouped_mm_rules.default_config(H100, shape, 8192)["prefetch"] == expected


@pytest.mark.parametrize(
    "shape",
    [
        *(Shape(128, 8, 2048, 768, dtype) for dtype in ("bf16", "fp8_block", "mxfp4")),
        Shape(128, 4, 2880, 2880, "mxfp4"),
    ],
)
def test_every_direct_choice_for_one_token_can_route(shape):
    default = rules.default_config(H100, shape, 1)
    ups = [parse_layer_config(default | up).up for up in rules.search_space(H100, shape, 1)["up"]]
    sizes = shape.top_k, shape.up_width, shape.weights
    assert {can_route(up, *sizes) for up in ups if up.direct} == {True}


@pytest.mark.parametrize(
    ("shape", "tokens", "merged", "held"),
    [
        (QWEN, 8, 0, 0),
        (QWEN, 16, 1, 1),
        (QWEN, 512, 1, 1),
        (QWEN, 2048, 1, 0),
        (QWEN, 4096, 0, 0),
        (DEEPSEEK, 4096, 0, 0),
        (Shape(8, 2, 4096, 14336), 512, 0, 0),
        (Shape(128, 8, 2048, 768, "fp8_channel"), 512, 0, 0),
    ],
)
def test_the_default_merges_the_gemms_where_activations_are_dear(shape, tokens, merged, held):
    config = rules.default_config(H100, shape, tokens)
    assert (config["down_merged"], config["down_held"]) == (merged, held)
    for other in (A100, find_device("NVIDIA H200")):
        assert not rules.default_config(other, shape, tokens)["down_merged"]


@pytest.mark.parametrize("tokens", [512, 16384])
def test_the_search_has_the_gemms_merged_and_apart(tokens):
    assert {one["down_merged"] for one in rules.search_space(H100, QWEN, tokens)["down"]} == {0, 1}


@pytest.mark.parametrize("tokens", [16, 512, 2048])
def test_a_merged_default_leaves_few_hopper_tiles_to_compile(tokens):
    default = rules.default_config(H100, QWEN, tokens)
    ups = [default | up for up in rules.search_space(H100, QWEN, tokens)["up"]]
    assert default in ups
    assert 3 <= sum(up["up_specialized"] for up in ups) <= 4 < len(ups)


@pytest.mark.parametrize(("tokens", "rows"), [(16, 16), (200, 32), (512, 128), (4096, 128)])
def test_block_fp8_is_chained_on_tiles_that_fit_its_experts(tokens, rows):
    shape = Shape(128, 8, 2048, 768, "fp8_block")
    layer = checked_layer_config(rules.default_config(H100, shape, tokens), H100, shape.weights)
    assert layer.sched.chain and layer.sched.apart
    for gemm in (layer.up, layer.down):
        assert (gemm.specialized, gemm.block_m, gemm.swap) == (1, rows, rows < 128)
    space = rules.search_space(H100, shape, tokens)
    assert {choice["sched_chain"] for choice in space["sched"]} == {0, 1}
    assert any(choice["down_overlap"] for choice in space["down"]) == (rows == 128)
    assert not any(choice["up_overlap"] for choice in space["up"])


def test_a_narrow_and_busy_down_gemm_has_two_programs_to_a_multiprocessor():
    downs = [parse_layer_config(rules.default_config(H100, DEEPSEEK, t)).down for t in (4096, 8192)]
    assert [programs_per_sm(down, H100) for down in downs] == [1, 2]
