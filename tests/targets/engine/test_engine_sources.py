"""Checks against the engines' real tables and loaders. Neither engine has to be installed."""

import ast
import functools
import json
import logging
import os
import re
from dataclasses import replace
from types import SimpleNamespace as Namespace
from unittest.mock import Mock

import pytest

from tests.engine_functions import SOURCES, needs_sources
from tests.targets.engine.tables import ENGINES, H100, SHAPE, contents, row, store_results

pytestmark = needs_sources
BATCHES = [*range(1, 1100), *range(1100, 70_000, 37)]


def shipped(engine):
    return SOURCES / engine / ENGINES[engine].package.tables_folder


@pytest.mark.slow
def test_every_triton_table_of_both_source_trees_round_trips(cli, tmp_path):
    report = cli.json("import", SOURCES)
    other_kernel = [file for file in report["skipped"] if "FlyDSL" in file["reason"]]
    assert (report["imported"], len(other_kernel)) == (819, 8)
    for engine, folder in {"vllm": "", "sglang": "configs"}.items():
        cli.json("export", "--format", engine, "--out", tmp_path / engine)
        expected = {n: text for n, text in contents(shipped(engine)).items() if "flydsl" not in n}
        assert contents(tmp_path / engine / folder) == expected


@functools.cache
def compiled_functions(path):
    """A module's config functions, without the imports that need a GPU build."""
    tree = ast.parse("from __future__ import annotations")
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef) and "config" in node.name:
            node.decorator_list = []
            node.body = [line for line in node.body if not isinstance(line, ast.ImportFrom)]
            tree.body.append(node)
    return compile(tree, path, "exec")


def engines_choice(engine, device, shape, folder):
    """The rows that the engine's own code picks for a batch, with its variable set to `folder`."""
    module = "fused_moe.py" if engine == "vllm" else "fused_moe_triton_config.py"
    path = shipped(engine).parent / module
    environ = {ENGINES[engine].table_files.variable: str(folder)} if folder else {}
    scope = {
        "__file__": str(path),
        "json": json,
        "os": Namespace(path=os.path, listdir=os.listdir, environ=environ),
        "logger": Mock(logging.Logger, info_once=Mock(), warning_once=lambda *_: None),
        "get_config": lambda: None,
        "get_config_lookup": lambda: None,
        "envs": Namespace(VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=folder),
        "current_platform": Namespace(is_rocm=lambda: False),
        "get_device_name_as_file_name": lambda: re.sub(r"[\s/]+", "_", device),
        "get_device_name": lambda: device,
        "get_exec": lambda: Namespace(
            deterministic=Namespace(enable_deterministic_inference=False)
        ),
        "triton": Namespace(__version__="3.6.0"),
        "_is_hip": False,
        "_is_xpu": False,
    }
    exec(compiled_functions(path), scope)
    scope["get_moe_configs"] = functools.cache(scope["get_moe_configs"])
    fp8 = shape.dtype == "fp8_block"
    block = 64 if shape.ffn % 128 else 128
    options = {"block_shape": [block, block]} if fp8 else {}
    weights = (shape.experts, 2 * shape.ffn, shape.hidden), (shape.experts, shape.hidden, shape.ffn)
    pick = functools.partial(
        scope["try_get_optimal_moe_config"], *weights, shape.top_k, "fp8_w8a8" if fp8 else None
    )

    def rows(tokens):
        if engine == "vllm":
            return [launched(pick(tokens, **options), tma=fp8)]
        up, (down, _) = pick(tokens, **options, return_down_config=True)
        return [launched(up, tma=False), launched(down or up, tma=False)]

    return rows


def launched(config, tma):
    return {"num_warps": 4, "num_stages": 3, "USE_TMA": tma, **config, "SPLIT_K": 1}


FP8 = replace(SHAPE, dtype="fp8_block")


@pytest.mark.parametrize(
    ("engine", "device", "shape", "filled_from"),
    [
        ("vllm", H100, replace(SHAPE, experts=100), "default"),
        ("vllm", H100, replace(FP8, experts=100), "default"),
        ("vllm", H100, replace(FP8, experts=100, ffn=192), "default"),
        ("vllm", "NVIDIA H200 NVL", replace(SHAPE, ffn=1024), "shipped"),
        ("vllm", "NVIDIA H200", replace(FP8, experts=256, ffn=256), "shipped"),
        ("sglang", H100, replace(SHAPE, experts=100), "default"),
        ("sglang", "NVIDIA H200 NVL", replace(FP8, experts=100), "default"),
        ("sglang", H100, SHAPE, "shipped"),
        ("sglang", "NVIDIA H20", replace(FP8, experts=257, ffn=256), "shipped"),
    ],
)
def test_the_engines_own_loader_reads_tuned_rows_and_otherwise_chooses_as_before(
    cli, tmp_path, monkeypatch, engine, device, shape, filled_from
):
    monkeypatch.syspath_prepend(SOURCES)
    tuned = {16: row(101), 2048: row(102)}
    store_results(engine, tuned, shape, device)
    report = cli.json("export", "--format", engine, "--out", tmp_path)
    assert filled_from in report["tuned"][0]["pinned_to"]
    before, after = (engines_choice(engine, device, shape, f) for f in (None, tmp_path))
    for tokens, config in tuned.items():
        assert all(found.items() >= config.items() for found in after(tokens))
    for tokens in BATCHES:
        if not (12 <= tokens <= 20 or 1792 <= tokens <= 2560):
            assert after(tokens) == before(tokens), tokens
