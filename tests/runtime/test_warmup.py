"""After a warm-up, no forward pass compiles."""

import os
import random
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch

import moetune
from moetune.kernels import checks
from moetune.runtime import active, prepare, warm_layer
from moetune.runtime.resolver import Resolver
from moetune.spec import Shape
from moetune.table import Table
from tests.runtime.layers import Layer, config, entry, write
from tests.samples import H100


@pytest.fixture
def listed(monkeypatch):
    """The token count, config and type of ids of each call whose launches a warm-up listed."""
    calls, layer_launches = [], warm_layer.layer_launches

    def record(like, tokens, chosen):
        calls.append((tokens, chosen, like.routes.ids.dtype))
        return layer_launches(like, tokens, chosen)

    monkeypatch.setattr(warm_layer, "layer_launches", record)
    return calls


def test_warmup_covers_each_token_count_and_dtype(listed):
    x = Layer.random()
    moetune.warmup(x.w_up, x.w_down, 2, [1, 40], ids_dtype=torch.int64, scoring="sigmoid")
    assert set(listed) == {
        (tokens, moetune.explain(x.w_down, 2, tokens).config, dtype)
        for tokens in (1, 40)
        for dtype in (torch.int32, torch.int64)
    }


def test_the_default_reaches_a_config_that_serves_one_token_count(tmp_path, listed, monkeypatch):
    monkeypatch.setattr(prepare, "compile_launches", lambda *_: [])
    rows = [entry(tokens, config(2)) for tokens in (5000, 5002)]
    moetune.configure(write(tmp_path / "t.json", *rows, entry(5001, config(3))))
    x = Layer.random()
    moetune.warmup(x.w_up, x.w_down, 2)
    assert (5001, config(3), torch.int32) in listed
    listed.clear()
    moetune.warmup(x.w_up.clone(), x.w_down.clone(), 2)  # the model's next layer
    assert not listed


@pytest.mark.parametrize("shape", [Shape(128, 8, 2048, 768), Shape(60, 4, 2048, 1408)], ids=str)
def test_skipping_lookups_changes_no_config(shape):
    resolve = partial(Resolver().resolve, H100, shape)
    configs = warm_layer.configs_at(range(1, 16385), resolve)
    for tokens in random.Random(0).sample(range(1, 16385), 300):
        assert configs[tokens] == resolve(tokens).config


@pytest.mark.parametrize("compiles", [True, False])
def test_a_new_config_is_used_once_a_thread_has_compiled_it(
    tmp_path, launched, monkeypatch, caplog, compiles
):
    moetune.configure(write(tmp_path / "t.json", entry(8, config(2))))
    x, may_end, compilers = Layer.random(), threading.Event(), []
    moetune.warmup(x.w_up, x.w_down, 2, 8)
    compile_launches = warm_layer.compile_launches

    def compile_slowly(*args):
        compilers.append(threading.current_thread())
        may_end.wait(60)
        if not compiles:
            raise RuntimeError("the compiler broke")
        return compile_launches(*args)

    monkeypatch.setattr(warm_layer, "compile_launches", compile_slowly)
    active.current().resolver.open(checks.current_device()).table = Table([entry(8, config(3))])
    active.current()._forget()
    x.assert_right(moetune.fused_experts(*x.args))
    may_end.set()
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        if "_compile" in thread.name:
            thread.join()
    x.assert_right(moetune.fused_experts(*x.args))
    assert launched == [config(2), config(3 if compiles else 2)]
    assert len(compilers) == 1
    assert compilers != [threading.current_thread()]
    assert ("the compiler broke" in caplog.text) != compiles


@pytest.mark.slow
def test_other_processes_build_every_binary_that_any_token_count_launches(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.runtime.warm_offline"]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)
