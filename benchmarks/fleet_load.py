"""A large table on one device, many polling clients and a push every second, on the loopback.

    python benchmarks/fleet_load.py

Each poller sends what a client sends, on a connection of its own, and drops the answer: 64 tables
would measure this machine's memory, not the service. One real client follows beside them, in a
process of its own. Each figure is printed beside its target, and the exit status is 1 if one is
missed.
"""

import argparse
import multiprocessing
import os
import random
import secrets
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import count, islice, product
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
from service import cpu_s, lookup_path, running

from moetune.db.store import Store
from moetune.formats.json_table import to_document
from moetune.runtime.client import Client
from moetune.spec import DEFAULT_TOKENS, Entry, Key, Origin, Shape
from moetune.spec.devices import CATALOGUE
from moetune.table import Query, Table
from moetune.targets import get_target

DEVICE = next(device for device in CATALOGUE if device.name == "NVIDIA H200")
PUSHED_SHAPE = Shape(128, 8, 1024, 512)  # no stored row has this H
REFRESH_S = 5.0  # the client's default
TIMEOUT_S = 120.0
TICK_S = 0.002

Figure = tuple[str, float, float | None]  # a name, a value, and the most that it may be


class Followed(NamedTuple):
    held_at: list[float]  # for each push, when the client first had it
    longest_stall_s: float  # of the thread that stands for the forward pass
    lookup_us: float


def make_row(shape: Shape, tokens: int) -> Entry:
    """A row with all the evidence that `tune` stores. The times are made up."""
    native = get_target("native")
    config = native.default_config(DEVICE, shape, tokens)
    times_us = [random.uniform(5e4, 6e4) for _ in range(5)]
    key, toolchain = Key.of(DEVICE.name, shape, tokens), native.toolchain()
    evidence = times_us[0], config, *times_us[1:], toolchain, time.time(), secrets.token_hex(16)
    return Entry(key, config, Origin.MEASURED, *evidence)


def make_rows() -> Iterator[Entry]:
    for ffn in count(128, 128):
        for experts, tokens in product(range(8, 108), DEFAULT_TOKENS):
            yield make_row(Shape(experts, 2, 2048, ffn), tokens)


def fill(database: Path, rows: int) -> Key:
    """Store the table, and return one of its keys."""
    entries = list(islice(make_rows(), rows))
    with Store(database) as store:
        store.offer(entries)
    return entries[-1].key


# The real client's process.

_client: Client


def start_client(url: str, folder: Path, rows: int) -> float:
    """Seconds until a client has the whole table, from the service or from its copy."""
    global _client
    started = time.perf_counter()
    _client = Client(url, DEVICE, cache_dir=folder, start_timeout_s=TIMEOUT_S)
    elapsed_s = time.perf_counter() - started
    if _client.error or len(_client.table.entries) < rows:
        raise RuntimeError(f"the client has {len(_client.table.entries)} rows: {_client.error}")
    get_target("native").toolchain()  # a process's first lookup would hash the kernels' source
    return elapsed_s


def follow(pushes: int) -> Followed:
    held_at: list[float] = []
    deadline, stalls_s, lookups_s = time.time() + pushes + TIMEOUT_S, [], []
    while len(held_at) < pushes and time.time() < deadline:
        query = Query.of(DEVICE.name, PUSHED_SHAPE, len(held_at) + 1)
        started = time.perf_counter()
        is_held = _client.table.lookup(query).match == "exact"
        lookups_s.append(time.perf_counter() - started)
        if is_held:
            held_at.append(time.time())
        time.sleep(TICK_S)
        stalls_s.append(time.perf_counter() - started - TICK_S)
    _client.close()
    held_at += [float("inf")] * (pushes - len(held_at))
    return Followed(held_at, max(stalls_s), statistics.median(lookups_s) * 1e6)


# The load.


def poll(http: httpx.Client, params: dict[str, str], etag: str) -> tuple[float, int, str]:
    """One poll's seconds and bytes, and the ETag for the next."""
    started = time.perf_counter()
    with http.stream("GET", "/v1/table", params=params, headers={"If-None-Match": etag}) as answer:
        size = sum(map(len, answer.iter_raw()))
    if answer.is_error:
        answer.raise_for_status()
    return time.perf_counter() - started, size, answer.headers["ETag"]


def connect(url: str) -> httpx.Client:
    # Without TLS there is no need to load certificates, once for each poller.
    return httpx.Client(base_url=url, timeout=TIMEOUT_S, verify=False, trust_env=False)


def keep_polling(
    url: str, params: dict[str, str], etag: str, until: float
) -> list[tuple[float, int]]:
    polls = []
    time.sleep(random.uniform(0, REFRESH_S))
    with connect(url) as http:
        while time.time() < until:
            elapsed_s, size, etag = poll(http, params, etag)
            polls.append((elapsed_s, size))
            time.sleep(REFRESH_S * random.uniform(0.75, 1))
    return polls


def keep_pushing(url: str, pushes: int) -> list[tuple[float, float]]:
    """When each push was sent, and its seconds."""
    headers = {"Authorization": f"Bearer {os.environ['MOETUNE_TOKEN']}"}
    sent, first_at = [], time.time()
    with connect(url) as http:
        for index in range(pushes):
            body = to_document(Table([make_row(PUSHED_SHAPE, index + 1)]))
            time.sleep(max(0, first_at + index - time.time()))
            sent_at = time.time()
            http.post("/v1/results", json=body, headers=headers).raise_for_status()
            sent.append((sent_at, time.time() - sent_at))
    return sent


def keep_looking_up(url: str, key: Key, until: float) -> list[float]:
    times_s = []
    with connect(url) as http:
        while time.time() < until:
            times_s.append(http.get(lookup_path(key)).raise_for_status().elapsed.total_seconds())
            time.sleep(0.1)
    return times_s


def percentile_99(values: Sequence[float]) -> float:
    return sorted(values)[len(values) * 99 // 100]


def measure(folder: Path, options: argparse.Namespace) -> Iterator[Figure]:
    params = {"device": DEVICE.name} | ({} if options.first_release else {"rows": "runtime"})
    database, spawn = folder / "service.db", multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as filler:
        key = filler.submit(fill, database, options.rows).result()
    with (
        running("-m", "moetune", "serve", "--db", database, "--port") as server,
        ProcessPoolExecutor(1, spawn) as runtime,
        ThreadPoolExecutor(options.clients + 2) as threads,
    ):
        url = f"http://127.0.0.1:{server.port}"
        with connect(url) as http:
            first_s, size, etag = poll(http, params, '""')
        yield "the first download, s", first_s, None
        yield "its size, MB", size / 1e6, None
        start = start_client, url, folder, options.rows
        yield "a client's start with no copy on disk, s", runtime.submit(*start).result(), None
        idle_s = keep_looking_up(url, key, time.time() + 3)

        used_s, until = cpu_s(server.process), time.time() + options.seconds
        following = runtime.submit(follow, options.seconds)
        pushing = threads.submit(keep_pushing, url, options.seconds)
        lookups = threads.submit(keep_looking_up, url, key, until)
        polling = [
            threads.submit(keep_polling, url, params, etag, until) for _ in range(options.clients)
        ]
        polls_s, sizes = zip(*(one for poller in polling for one in poller.result()), strict=True)
        sent_at, pushes_s = zip(*pushing.result(), strict=True)
        followed, used_s = following.result(), cpu_s(server.process) - used_s
        delays_s = [held - sent for held, sent in zip(followed.held_at, sent_at, strict=True)]

        yield f"99% of {len(polls_s):,} polls, s", percentile_99(polls_s), 1
        yield "the median poll, bytes", statistics.median(sizes), None
        yield "from a push to the client, worst, s", max(delays_s), 10
        yield "a push, worst, s", max(pushes_s), None
        yield "/v1/config, median without load, ms", statistics.median(idle_s) * 1e3, None
        yield "/v1/config, median under load, ms", statistics.median(lookups.result()) * 1e3, None
        yield "a lookup in the client, median, us", followed.lookup_us, None
        yield "the client's longest stall, ms", followed.longest_stall_s * 1e3, None
        yield "the service's CPU, share of one core", used_s / options.seconds, None
        yield "the service's memory, MB", server.process.memory_info().rss / 1e6, None
        yield "a client's start from its copy, s", runtime.submit(*start).result(), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=int, default=60, help="of load; at least 6")
    parser.add_argument("--first-release", action="store_true", help="poll as its clients do")
    options = parser.parse_args()
    if min(options.rows, options.clients) < 1 or options.seconds <= REFRESH_S:
        parser.error("it needs a row, a client and 6 seconds")
    random.seed(0)
    os.environ["MOETUNE_TOKEN"] = secrets.token_hex(16)
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for name, value, limit in measure(Path(folder), options):
            verdict = ""
            if limit is not None:
                missed |= value >= limit
                verdict = f"   target < {limit:<3} {'met' if value < limit else 'MISSED'}"
            print(f"{name:45} {value:10.3f}{verdict}", flush=True)
    print(f"load average {psutil.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    sys.exit(missed)


if __name__ == "__main__":
    main()
