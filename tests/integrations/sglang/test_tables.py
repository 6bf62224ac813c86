"""MOETUNE_PLUGIN=tables: which rows SGLang's real Triton layer is launched with."""

import logging
from dataclasses import replace

import pytest

from moetune.kernels.checks import current_device
from moetune.spec import Shape
from moetune.targets.sglang.rules import from_rows
from tests.api.conftest import http, start, store, url
from tests.api.services import TOKEN, eventually
from tests.integrations.sglang.layers import Layer, copy_of, error
from tests.integrations.sglang.sources import ModelRunner, needs_sources
from tests.targets.engine.tables import row, store_results

__all__ = ["http", "start", "store", "url"]  # the service's fixtures
pytestmark = [needs_sources, pytest.mark.usefixtures("server")]

SHAPE = Shape(4, 2, 32, 16, "fp16")
UP, DOWN = row(3, block_m=16), row(5, block_m=16)
DEFAULT_GROUP = 8  # of SGLang's own rule, for more tokens than experts
CONFIG_ARGUMENT = 14


def store_row(shape):
    device = current_device()
    store_results("sglang", {5: from_rows(UP, DOWN, device)}, shape, device.name)


def groups_launched(their_gemm, layer):
    batch = layer.batch(5)
    assert error(layer(copy_of(batch)), layer.expected(batch)) < 0.003
    return [call.args[CONFIG_ARGUMENT]["GROUP_SIZE_M"] for call in their_gemm.call_args_list]


def test_each_gemm_gets_its_own_row(start_sglang):
    store_row(SHAPE)
    assert groups_launched(start_sglang("tables"), Layer()) == [3, 5]


@pytest.mark.parametrize("other", [{"hidden": 64}, {"activation": "gelu"}, {"ffn": 32}])
def test_another_layers_row_is_not_used(start_sglang, other):
    store_row(replace(SHAPE, **other))
    assert groups_launched(start_sglang("tables"), Layer()) == [DEFAULT_GROUP] * 2


def test_deterministic_inference_keeps_its_config(start_sglang, server, caplog):
    store_row(SHAPE)
    server.batch_invariant = True
    their_gemm, layer = start_sglang("tables"), Layer()
    assert groups_launched(their_gemm, layer) == [DEFAULT_GROUP] * 2
    with caplog.at_level(logging.INFO, "sglang.moetune"):
        ModelRunner(layer).forward(layer.batch(5))
    assert "0 of 1 MoE layers" in caplog.messages[-1]
    assert "deterministic inference is on" in caplog.messages[-1]


@pytest.mark.parametrize(("mode", "target"), [("tables", "sglang"), ("kernels", "native")])
def test_a_miss_reaches_the_service(start_sglang, monkeypatch, url, http, mode, target):
    from moetune.runtime import sources

    opened, open_source = [], sources.open_source

    def remembering(*args, **options):
        opened.append(open_source(*args, **options))
        return opened[-1]

    for module in ("runtime.resolver", "integrations.engine_rows"):
        monkeypatch.setattr(f"moetune.{module}.open_source", remembering)
    monkeypatch.setenv("MOETUNE_SOURCE", url)
    monkeypatch.setenv("MOETUNE_TOKEN", TOKEN)
    start_sglang(mode)
    layer = Layer(activation="gelu")
    layer(layer.batch(5))
    [source] = opened
    source.close()  # sends what is waiting
    [miss] = eventually(lambda: http.get("/v1/misses").json()["misses"])
    sizes = {"experts": 4, "top_k": 2, "hidden": 32, "ffn": 16, "tokens": 5}
    assert (
        miss.items() >= {**sizes, "target": target, "dtype": "fp16", "activation": "gelu"}.items()
    )
