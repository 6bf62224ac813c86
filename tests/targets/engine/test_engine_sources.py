"""Checks against the engines' real tables and loaders. Neither engine has to be installed."""

import ast
import functools
import json
import logging
import math
import os
import re
from dataclasses import replace
from types import SimpleNamespace as Namespace
from unittest.mock import Mock

import pytest

from moetune.spec import Shape
from tests.engine_functions import SOURCES, needs_sources
from tests.targets.engine.tables import ENGINES, H100, SHAPE, contents, row, store_results

pytestmark = needs_sources
BATCHES = [*range(1, 1100), *range(1100, 70_000, 137), *range(12_800, 13_000)]

# The `dtype` and `block_shape` with which a layer asks an engine for its row.
PASSED = {
    "bf16": (None, None),
    "fp8_block": ("fp8_w8a8", [128, 128]),
    "fp8_tensor": ("fp8_w8a8", None),
    "fp8_channel": ("fp8_w8a8", None),
    "int8_channel": ("int8_w8a8", None),
    "int8_channel_a16": ("int8_w8a16", None),
    "int8_g128": ("int8_w8a16", [0, 128]),
    "int4_g32": ("int4_w4a16", [0, 32]),
}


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
        if isinstance(node, ast.FunctionDef) and re.search("config|use_cuda", node.name):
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
        "current_platform": Namespace(is_rocm=lambda: False, is_cuda=lambda: True),
        "next_power_of_2": lambda count: 2 ** math.ceil(math.log2(count)),
        "_use_low_smem_fp8_default": lambda: "L40S" in device,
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
    word, block = PASSED[shape.dtype]
    options = {"block_shape": [64, 64] if fp8 and shape.ffn % 128 else block}
    if engine == "sglang":
        options["per_channel_quant"] = shape.dtype.endswith("_channel")
    elif word == "int8_w8a8":
        word = None
    packed = 2 if word == "int4_w4a16" else 1
    up = shape.experts, 2 * shape.ffn, shape.hidden // packed
    down = shape.experts, shape.hidden, shape.ffn // packed
    pick = functools.partial(scope["try_get_optimal_moe_config"], up, down, shape.top_k, word)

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
        *(
            (engine, H100, replace(SHAPE, experts=100, dtype=dtype), "default")
            for engine, target in ENGINES.items()
            for dtype in list(PASSED)[2:]
            if dtype in target.dtypes
        ),
        ("sglang", "NVIDIA L40S", replace(SHAPE, experts=100, dtype="fp8_tensor"), "default"),
        ("vllm", H100, Shape(16, 2, 4096, 1792, "int8_g128"), "shipped"),
        ("vllm", H100, Shape(8, 2, 4096, 3584, "int8_channel"), "shipped"),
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
