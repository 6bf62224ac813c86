import pytest

from moetune.errors import IllegalConfigError
from moetune.spec import Config, Shape
from moetune.spec.devices import CATALOGUE, cautious_device, find_device
from moetune.targets.engine import launch
from moetune.targets.sglang import rules as sglang_rules
from moetune.targets.vllm import rules as vllm_rules

H100 = find_device("NVIDIA H100 80GB HBM3")
MI300X = find_device("AMD Instinct MI300X")
BF16 = Shape(128, 8, 2048, 768)
FP8 = Shape(128, 8, 2048, 768, "fp8_block")
ROW = launch.Tile(64, 128, 128, 1, 4, 3).config()
both_engines = pytest.mark.parametrize("rules", [vllm_rules, sglang_rules])


@pytest.mark.parametrize(
    ("rules", "device", "shape", "tokens", "tile"),
    [
        (vllm_rules, H100, BF16, 32, (16, 64, 128, 1, 4, 4)),
        (vllm_rules, H100, BF16, 33, (32, 64, 128, 1, 4, 3)),
        (vllm_rules, H100, BF16, 128, (64, 128, 64, 1, 4, 3)),
        (vllm_rules, H100, BF16, 513, (128, 128, 64, 1, 8, 3)),
        (vllm_rules, H100, BF16, 129 * 128, (128, 128, 64, 16, 8, 3)),
        (vllm_rules, MI300X, BF16, 1, (16, 64, 128, 1, 4, 2)),
        (vllm_rules, H100, FP8, 4, (16, 64, 128, 1, 4, 4)),
        (vllm_rules, H100, FP8, 9, (16, 128, 128, 1, 4, 3)),
        (vllm_rules, H100, FP8, 65, (64, 128, 128, 32, 4, 3)),
        (vllm_rules, H100, Shape(128, 8, 4096, 160, "fp8_block"), 4, (16, 32, 32, 1, 4, 3)),
        (sglang_rules, H100, BF16, 128, (16, 32, 64, 1, 4, 3)),
        (sglang_rules, H100, BF16, 129, (64, 64, 32, 8, 4, 3)),
        (sglang_rules, MI300X, FP8, 1, (64, 128, 128, 32, 4, 2)),
    ],
)
def test_the_default_is_the_engines_rule(rules, device, shape, tokens, tile):
    config = rules.default_config(device, shape, tokens)
    assert tuple(config[name] for name in launch.FIELDS) == tile


@both_engines
@pytest.mark.parametrize("shape", [BF16, FP8, Shape(4, 1, 24, 8, "fp16", "relu2_no_mul")])
def test_defaults_and_choices_are_legal_on_every_kind_of_device(rules, shape):
    kinds = {(device.arch, device.smem_bytes): device for device in CATALOGUE}
    for device in [*kinds.values(), cautious_device("next year's GPU")]:
        for tokens in (1, 48, 4096):
            default = rules.default_config(device, shape, tokens)
            rules.check_config(default, device, shape)
            choices = rules.search_space(device, shape, tokens)["tile"]
            assert len(set(choices)) == len(choices) > 0
            for choice in choices[::7]:
                assert default | choice == choice
                rules.check_config(choice, device, shape)


def test_a_default_beyond_the_device_loses_stages():
    small = cautious_device("small")
    tile = launch.shrink_to_fit(launch.Tile(128, 256, 128, 1, 8, 4), small, BF16)
    assert tile == (128, 256, 64, 1, 8, 2)


@both_engines
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"BLOCK_SIZE_M": 48}, "power of two"),
        ({"BLOCK_SIZE_N": 0}, "BLOCK_SIZE_N must be from"),
        ({"num_stages": "3"}, "num_stages must be from"),
        ({"GROUP_SIZE_M": True}, "GROUP_SIZE_M must be from"),
        ({"USE_TMA": "false"}, "true or false"),
        ({"up_block_m": 64}, "takes no 'up_block_m'"),
        ({"waves_per_eu": 2}, "takes no 'waves_per_eu'"),
        ({"BLOCK_SIZE_N": 256, "num_stages": 5}, "shared memory"),
    ],
)
def test_a_bad_row_is_refused_by_name(rules, change, cause):
    with pytest.raises(IllegalConfigError, match=cause):
        rules.check_config(ROW | change, H100, BF16)


@both_engines
def test_only_the_tile_sizes_are_required(rules):
    rules.check_config(Config({name: ROW[name] for name in launch.FIELDS[:4]}), H100, BF16)
    with pytest.raises(IllegalConfigError, match="lacks BLOCK_SIZE_M"):
        rules.check_config(Config({"USE_TMA": False}), H100, BF16)


def test_a_step_beyond_the_fp8_block_is_harmless_in_vllm_and_unsafe_in_sglang():
    long = ROW | {"BLOCK_SIZE_K": 256, "num_stages": 2}
    vllm_rules.check_config(long | {"SPLIT_K": 1}, H100, FP8)
    assert vllm_rules.from_row(long, H100, FP8)["BLOCK_SIZE_K"] == 128
    sglang_rules.check_config(long, H100, BF16)
    for config in (long, sglang_rules.from_rows(ROW, long, H100)):
        with pytest.raises(IllegalConfigError, match="output would be wrong"):
            sglang_rules.check_config(config, H100, FP8)
    with pytest.raises(IllegalConfigError, match="SPLIT_K"):
        sglang_rules.check_config(ROW | {"SPLIT_K": 1}, H100, BF16)


@pytest.mark.parametrize(
    ("tile", "shape", "compiled_bytes"),
    [
        ((64, 64, 64, 1, 4, 3), BF16, 49152),
        ((16, 128, 128, 1, 4, 4), FP8, 73728),
        ((64, 128, 128, 1, 4, 4), FP8, 98304),
        ((16, 32, 128, 1, 4, 4), FP8, 18432),
    ],
)
def test_shared_memory_is_what_triton_gave_vllms_kernel_less_barriers(tile, shape, compiled_bytes):
    assert launch.smem_bytes(launch.Tile(*tile), H100, shape) == compiled_bytes
