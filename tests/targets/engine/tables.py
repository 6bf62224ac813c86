"""Builders of engine tables and stored results, and the engines' row choice written out again."""

import json

from moetune.db.store import Store
from moetune.spec import Config, Entry, Key, Origin, Shape, Toolchain
from moetune.targets import get_target

ENGINES = {name: get_target(name) for name in ("vllm", "sglang")}
H100 = "NVIDIA H100 80GB HBM3"
SHAPE = Shape(128, 8, 2048, 768)
NAME = "E=128,N=768,device_name=NVIDIA_H100_80GB_HBM3.json"
SGLANG_FOLDER = "configs/triton_3_6_0"
DOWN = NAME.replace(".json", "_down.json")
BATCHES = [*range(1, 600), *range(600, 40_000, 61), 6144, 6145, 16511, 16512, 10**6]


def row(group, block_m=64, **more):
    """A legal row, told apart from others by its group size."""
    tile = {"BLOCK_SIZE_M": block_m, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": group}
    return {**tile, "num_warps": 4, "num_stages": 2, **more}


def save(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(table))
    return path


def store_results(target, rows, shape=SHAPE, device=H100):
    entries = [
        Entry(
            Key.of(device, shape, tokens, target),
            Config(config),
            Origin.MEASURED,
            latency_us=1e4,
            toolchain=Toolchain(triton="3.6.0+git1"),
        )
        for tokens, config in rows.items()
    ]
    with Store() as store:
        store.offer(entries)


def contents(folder):
    """Each table below a folder, as text that also tells key order, and true from 1."""
    return {
        str(path.relative_to(folder)): json.dumps(load(path)) for path in folder.rglob("E=*.json")
    }


def load(path):
    return {
        key: dict(sorted(value.items())) if isinstance(value, dict) else value
        for key, value in json.loads(path.read_text()).items()
    }


def chosen(table, tokens):
    """The key that an engine takes for a batch."""
    return sorted(table, key=lambda key: abs(int(key) - tokens))[0]


def assert_filled(table, tuned, before):
    """A batch takes a tuned row that was measured near it, or just what it took before."""
    assert [int(key) for key in table] == sorted(map(int, table))
    assert {tokens: table[chosen(table, tokens)] for tokens in tuned} == tuned
    for tokens in BATCHES:
        key = int(chosen(table, tokens))
        if key in tuned:
            assert key / 2 <= tokens <= key * 2
        else:
            assert table[str(key)] == before(tokens), tokens
