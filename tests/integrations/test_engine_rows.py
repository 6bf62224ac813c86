"""Rows for an engine's own kernel."""

import pytest
import torch

from moetune.db.store import Store
from moetune.integrations.engine_rows import EngineLayer, EngineRows
from moetune.kernels.checks import current_device
from moetune.spec import Config, Entry, Key, Origin
from tests.targets.engine.tables import row

LAYER = EngineLayer(128, 8, 2048, 768, "bf16")


def store(origin=Origin.MEASURED, **changes):
    key = Key(current_device().name, 128, 64, 2048, 768, 8, target="vllm")._replace(**changes)
    with Store() as opened:
        opened.offer([Entry(key, Config(row(7)), origin, 1e4)])


def test_a_row_serves_its_layer_near_its_batch_size():
    store()
    rows = EngineRows("vllm")
    answers = [rows.row_for(LAYER, tokens) for tokens in (0, 8, 40, 64, 4096)]
    assert answers == [None, None, Config(row(7)), Config(row(7)), None]
    assert EngineRows("sglang").row_for(LAYER, 64) is None


@pytest.mark.parametrize(
    "change",
    [{"hidden": 4096}, {"top_k": 4}, {"dtype": "fp16"}, {"activation": "gelu"}, {"ep_size": 2}],
)
def test_a_row_serves_no_other_layer(change):
    store()
    assert EngineRows("vllm").row_for(LAYER._replace(**change), 64) is None


def test_an_imported_row_leaves_the_engines_choice():
    store(Origin.IMPORTED, hidden=None, top_k=None)
    assert EngineRows("vllm").row_for(LAYER, 64) is None


def test_one_of_several_routing_profiles_serves():
    store(routing="chat")
    store(routing="code")
    assert EngineRows("vllm").row_for(LAYER, 64) == Config(row(7))


def test_a_layer_that_no_key_can_name_says_why():
    rows, layer = EngineRows("vllm"), LAYER._replace(activation="swigluoai")
    assert "swigluoai" in rows.why_untunable(layer)
    assert rows.row_for(layer, 64) is None


def test_a_broken_source_is_logged_once(monkeypatch, tmp_path, caplog):
    (tmp_path / "rows.json").write_text("{")
    monkeypatch.setenv("MOETUNE_SOURCE", str(tmp_path / "rows.json"))
    rows = EngineRows("vllm")
    assert [rows.row_for(LAYER, tokens) for tokens in (1, 2)] == [None, None]
    [message] = caplog.messages
    assert "rows.json" in message and "keeps its own tables" in message


def test_the_source_is_not_read_during_capture(monkeypatch):
    store()
    rows = EngineRows("vllm")
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert rows.row_for(LAYER, 64) is None
    assert rows.row_for(LAYER, 64) == Config(row(7))
