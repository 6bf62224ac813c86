"""Each installed engine's real kernel. The two cannot share an environment, so one half skips."""

import json
from importlib import import_module

import pytest

from moetune.errors import InputError
from moetune.spec import Config, Shape
from moetune.spec.versions import installed_version
from moetune.targets import get_target
from tests.targets.engine.tables import ENGINES

pytestmark = pytest.mark.gpu

# Small tiles compile quickly. No engine ships a table for six experts.
TILE = Config(
    {
        "BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1,
        "num_warps": 4, "num_stages": 2,
    }
)  # fmt: skip
TOKENS = 37
WITHOUT_BLOCKS = (
    "fp8_tensor", "fp8_channel", "int8_channel", "int8_channel_a16", "int8_g64", "int4_g32",
)  # fmt: skip


def layer(dtype="bf16", activation="silu"):
    return Shape(6, 3, 384, 256, dtype, activation)


def skip_unless_tuned(engine, dtype):
    if dtype not in ENGINES[engine].dtypes:
        pytest.skip(f"{ENGINES[engine].title} never runs {dtype}")


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    if installed_version(request.param) is None:
        pytest.skip(f"{ENGINES[request.param].title} is not installed")
    return request.param


@pytest.fixture(scope="module")
def target(engine):
    return import_module(f"moetune.targets.{engine}.binding")


@pytest.fixture(scope="module")
def card(target):
    import torch

    from moetune.tuner.workers.cuda import Card

    stream = torch.cuda.current_stream()
    yield Card()
    torch.cuda.set_stream(stream)


@pytest.mark.parametrize(
    ("shape", "tma"),
    [
        (layer("bf16"), False),
        (layer("fp16", "relu2_no_mul"), False),
        (layer("fp8_block"), True),
        (layer("bf16").in_variant(4), False),
        (layer("fp8_block").in_variant(4), False),
        (Shape(6, 3, 384, 192, "fp8_block"), False),
        *((layer(dtype), False) for dtype in WITHOUT_BLOCKS),
        (layer("fp8_tensor").in_variant(4), False),
        (layer("int4_g128").in_variant(4), False),
    ],
    ids=[
        *("bf16", "fp16", "fp8_block", "bf16 ep4", "fp8_block ep4", "split blocks"),
        *(*WITHOUT_BLOCKS, "fp8_tensor ep4", "int4_g128 ep4"),
    ],
)
def test_a_captured_call_is_right_and_keeps_its_input(engine, target, card, shape, tma):
    from moetune.ops import reference
    from moetune.tuner.routing import Routing
    from moetune.tuner.workers.workload import Workloads, poisoned_memory

    skip_unless_tuned(engine, shape.dtype)
    target.check_shape(shape)
    work = Workloads(shape, Routing(), 0, card.device, card.place)[TOKENS]
    inputs = work.calls[-1]
    hidden = inputs.hidden.clone()
    call = target.bind(shape, inputs, TILE | {"USE_TMA": tma})
    with poisoned_memory():
        assert reference.output_error(call(), work.expected) <= shape.weights.tolerance
    graph = card.capture([call])
    graph.output.zero_()
    graph.replay()
    assert reference.output_error(graph.output, work.expected) <= shape.weights.tolerance
    assert inputs.hidden.equal(hidden)


@pytest.mark.parametrize("dtype", ["bf16", "fp8_block", *WITHOUT_BLOCKS])
def test_without_a_table_the_engine_chooses_what_our_copy_of_its_rule_does(
    engine, target, card, dtype
):
    skip_unless_tuned(engine, dtype)
    shape = layer(dtype)
    for tokens in range(1, 1100):
        expected = get_target(engine).default_config(card.device, shape, tokens)
        assert target.default_config(shape, tokens) == expected


def test_the_incumbent_comes_from_the_users_folder(engine, target, card, tmp_path, monkeypatch):
    shape = Shape(7, 3, 384, 256)  # not asked for before: the engines remember each answer
    folder = tmp_path / "configs" / "triton_3_0_0" if engine == "sglang" else tmp_path
    folder.mkdir(parents=True, exist_ok=True)
    table = {"1": dict(TILE), "100": dict(TILE | {"BLOCK_SIZE_M": 32})}
    (folder / ENGINES[engine].table_files.file_name(card.device.name, shape)).write_text(
        json.dumps(table)
    )
    monkeypatch.setenv(ENGINES[engine].table_files.variable, str(tmp_path))
    assert [target.default_config(shape, t)["BLOCK_SIZE_M"] for t in (50, 51)] == [16, 32]


@pytest.mark.parametrize(
    ("shape", "cause"),
    [(layer(activation="relu2"), "no relu2 activation"), (Shape(6, 3, 384, 48, "fp8_block"), "48")],
)
def test_a_layer_that_the_kernel_cannot_run_is_refused_by_name(target, shape, cause):
    with pytest.raises(InputError, match=cause):
        target.check_shape(shape)
