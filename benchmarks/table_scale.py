"""How the store and the lookup scale from 10,000 to 100,000 best configs. Needs no GPU.

Usage: python benchmarks/table_scale.py [ROWS ...]
"""

import random
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from moetune.cli.output import print_table
from moetune.db.store import Store
from moetune.formats.tables import read_table, write_table
from moetune.spec import DEFAULT_TOKENS, Entry, Key, Origin, Shape, Toolchain
from moetune.spec.devices import find_device
from moetune.table import Query
from moetune.targets import get_target

LOOKUPS = 20_000


def synthetic_entries(count):
    """Layers of 18 token counts each, with legal native configs and made-up times."""
    rng, rules, device = random.Random(0), get_target("native"), find_device("NVIDIA H200")
    base_shape = Shape(128, 8, 2048, 1024)
    base = rules.default_config(device, base_shape, 512)
    space = rules.search_space(device, base_shape, 512)
    configs = [base | rng.choice(space["up"]) | rng.choice(space["down"]) for _ in range(2000)]
    toolchain = Toolchain("3.6.0", "2.11.0", "580.65", "0123456789ab")
    for index in range(count):
        layer, step = divmod(index, len(DEFAULT_TOKENS))
        shape = Shape(8 * (1 + layer % 64), 8, 1024 * (1 + layer // 64), 1024)
        us = rng.uniform(50, 2000)
        yield Entry(
            Key.of(device.name, shape, DEFAULT_TOKENS[step]), rng.choice(configs), Origin.MEASURED,
            us, base, us * 1.1, us * 1.1, us * 0.8, us * 0.01, toolchain, 1.7e9, f"run-{layer}",
        )  # fmt: skip


def measure(count, folder):
    figures = {}

    def timed(name, work):
        started = time.process_time()
        result = work()
        figures[name] = f"{time.process_time() - started:.2f}"
        return result

    entries = list(synthetic_entries(count))
    with Store(folder / f"{count}.db") as store:
        timed("store, s", lambda: store.offer(entries))
        del entries[LOOKUPS:]
        table = timed("load, s", store.table)
        tracemalloc.start()
        again = store.table()
        figures["table, MB"] = f"{tracemalloc.get_traced_memory()[0] / 1e6:.0f}"
        tracemalloc.stop()
    keys = [entry.key for entry in random.Random(1).choices(again.entries, k=LOOKUPS)]
    queries = [Query(*key[:5]) for key in keys]
    for _ in range(2):  # the second pass finds the legality checks cached
        started = time.process_time()
        for query in queries:
            table.lookup(query)
        figures["lookup, us"] = f"{(time.process_time() - started) / LOOKUPS * 1e6:.1f}"
    for format in ("json", "csv"):
        path = folder / f"table.{format}"
        timed(f"write {format}, s", lambda path=path, f=format: write_table(table, path, f))
        timed(f"read {format}, s", lambda path=path: read_table(path))
    return figures


def main():
    counts = [int(text) for text in sys.argv[1:]] or [10_000, 100_000]
    with tempfile.TemporaryDirectory() as folder:
        results = [measure(count, Path(folder)) for count in counts]
    rows = [[name, *(figures[name] for figures in results)] for name in results[0]]
    print_table(["CPU time", *(f"{count:,} rows" for count in counts)], rows)


if __name__ == "__main__":
    main()
