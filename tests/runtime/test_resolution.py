import builtins
import socket
import sqlite3

import pytest
import torch

import moetune
from moetune.errors import InputError
from moetune.kernels import checks
from moetune.runtime import active, shipped, sources
from moetune.spec import Toolchain
from moetune.table import Table
from moetune.targets import get_target
from tests.runtime.layers import SHAPE, Layer, config, entry, write


@pytest.fixture
def ship(tmp_path, monkeypatch):
    monkeypatch.setattr("moetune.table.shipped.FOLDER", tmp_path)
    monkeypatch.setattr(shipped, "LAYERS", {"tiny": SHAPE})
    shipped.shipped_table.cache_clear()
    yield lambda *entries: list(shipped.write_shipped(Table(entries), tmp_path))
    shipped.shipped_table.cache_clear()


def test_default_rule_needs_nothing_and_creates_nothing(tmp_path, monkeypatch, launched):
    monkeypatch.setenv("MOETUNE_DB", str(tmp_path / "moetune.db"))
    monkeypatch.setenv("MOETUNE_CACHE_DIR", str(tmp_path / "cache"))
    x = Layer.random()
    x.assert_right(moetune.fused_experts(*x.args))
    assert launched == [get_target("native").default_config(checks.current_device(), SHAPE, 8)]
    assert (x.explain().match, x.explain().source) == ("default", "default rule")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("t.json", "configure"),
        ("t.csv", "configure"),
        ("t.db", "configure"),
        ("t.db", "url"),
        ("t.db", "MOETUNE_DB"),
        ("t.json", "MOETUNE_SOURCE"),
    ],
)
def test_op_runs_with_the_stored_config(tmp_path, monkeypatch, launched, name, how):
    path = write(tmp_path / name, entry(8, config()))
    if how.isupper():
        monkeypatch.setenv(how, str(path))
    else:
        moetune.configure(f"sqlite:///{path}" if how == "url" else path)
    x = Layer.random()
    x.assert_right(moetune.fused_experts(*x.args))
    assert launched == [config()]
    assert x.explain().match == "exact"
    assert x.explain().source.endswith(name)


def test_source_then_shipped_then_default(tmp_path, ship):
    ship(entry(8, config(3)), entry(100, config(4)))
    moetune.configure(write(tmp_path / "t.json", entry(8, config(2))))
    w_down = Layer.random().w_down
    found = [moetune.explain(w_down, 2, tokens) for tokens in (8, 12, 100, 1000)]
    assert [f.config for f in found[:3]] == [config(2), config(2), config(4)]
    assert [f.match for f in found] == ["exact", "nearest", "exact", "default"]
    assert [f.source for f in found[2:]] == ["shipped table", "default rule"]


def test_only_native_configs_that_fit_are_used(tmp_path):
    too_big = entry(8, config(16, 128, 256, 256))
    moetune.configure(write(tmp_path / "t.json", too_big, entry(8, config(), target="vllm")))
    assert Layer.random().explain().match == "default"


def test_stale_rows_are_used_and_flagged(tmp_path):
    moetune.configure(write(tmp_path / "t.json", entry(8, config(), toolchain=Toolchain("3.0.0"))))
    found = Layer.random().explain()
    assert (found.config, found.stale) == (config(), True)


def test_routing_profile(tmp_path):
    rows = [entry(8, config(2), routing="zipf:1"), entry(8, config(3), routing="zipf:2")]
    path, x = write(tmp_path / "t.json", *rows), Layer.random()
    for routing, expected in (("zipf:2", 3), (None, 2), ("uniform", 2)):
        moetune.configure(path, routing=routing)
        assert x.explain().config == config(expected)


@pytest.mark.parametrize("tokens", [8, 300])
def test_fp32_runs_where_the_fp16_tiles_would_not_fit(tmp_path, tokens):
    moetune.configure(write(tmp_path / "t.json", entry(8, config(4, 64, 128, 128))))
    x = Layer.random(tokens, dtype=torch.float32)
    x.assert_right(moetune.fused_experts(*x.args))


def test_a_bad_source_is_refused_and_changes_nothing(tmp_path):
    moetune.configure(write(tmp_path / "t.json", entry(8, config())))
    (tmp_path / "cut.json").write_text('{"format": "moetune-table", "ent')
    (tmp_path / "cut.db").write_bytes(b"SQLite format 3\0" + b"\xff" * 5000)
    bad = [tmp_path / name for name in ("absent.db", "cut.json", "cut.db", "")]
    for source in (*bad, f"sqlite:///{tmp_path}/absent.db", "ftp://x", "", 3):
        with pytest.raises(InputError):
            moetune.configure(source)
    assert Layer.random().explain().config == config()
    assert not (tmp_path / "absent.db").exists()


def test_a_bad_environment_warns_and_does_not_break_the_layer(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MOETUNE_SOURCE", str(tmp_path / "absent.json"))
    x = Layer.random()
    x.assert_right(moetune.fused_experts(*x.args))
    assert "absent.json" in caplog.text


def test_the_snapshot_outlives_its_source(tmp_path, caplog):
    path = write(tmp_path / "t.db", entry(8, config()))
    moetune.configure(path)
    path.write_bytes(b"damaged")
    moetune.configure(path)
    assert Layer.random().explain().config == config()
    assert "last snapshot" in caplog.text


def test_resolving_reads_nothing_once_warm(tmp_path, monkeypatch):
    moetune.configure(write(tmp_path / "t.db", entry(8, config())))
    w_down = Layer.random().w_down
    moetune.explain(w_down, 2, 1000)
    with monkeypatch.context() as patch:
        for module, name in ((builtins, "open"), (sqlite3, "connect"), (socket, "socket")):
            patch.setattr(module, name, None)
        found = [active.current().config_for(w_down, (t, 2), "silu") for t in (8, 9, 2000)]
    assert found[:2] == [config(), config()]


def test_capture_neither_reads_the_source_nor_takes_a_new_config(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MOETUNE_SOURCE", str(write(tmp_path / "t.json", entry(8, config()))))
    w_down, device = Layer.random().w_down, checks.current_device()

    def resolve(capturing):
        monkeypatch.setattr(active, "_capturing", lambda tensor: capturing)
        return active.current().config_for(w_down, (8, 2), "silu")

    assert resolve(capturing=True) == get_target("native").default_config(device, SHAPE, 8)
    assert "moetune.warmup" in caplog.text
    assert resolve(capturing=False) == config()
    active.current().resolver.open(device).table = Table([entry(8, config(3))])
    active.current()._forget()
    assert resolve(capturing=True) == config()
    assert resolve(capturing=False) == config(3)


def test_a_password_is_never_shown():
    shown = sources.printable("postgresql://me:secret@db/tuning?password=secret")
    assert shown == "postgresql://db/tuning"
