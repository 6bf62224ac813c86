"""The service at 10,000 and 100,000 stored configs, beside an empty FastAPI route.

    python benchmarks/service.py

The three servers take load in turns, so that a busy machine slows them alike. Each figure is
printed beside its target, and the exit status is 1 if one is missed.
"""

import argparse
import gc
import io
import random
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import replace
from itertools import cycle, islice, product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import httpx
import psutil

from moetune.api.app import create_app
from moetune.cli.app import build_app
from moetune.db.store import Store
from moetune.formats.tables import write_table
from moetune.spec import DEFAULT_TOKENS, Entry, Key, Origin, Shape
from moetune.spec.devices import CATALOGUE
from moetune.table import Table
from moetune.targets import get_target
from moetune.targets.native.revision import FIRST_RELEASE

SMALL, LARGE = 10_000, 100_000
CONNECTIONS = 16
REPEATS = 3  # of each command; the least CPU time counts
EMPTY_SERVER = """
import sys, fastapi, uvicorn
app = fastapi.FastAPI()
@app.get("/healthz")
async def empty():
    return {}
uvicorn.run(app, port=int(sys.argv[1]), log_level="warning", access_log=False)
"""


class Server(NamedTuple):
    port: int
    process: psutil.Process
    start_s: float
    start_cpu_s: float


def make_entries() -> Iterator[Entry]:
    """Native rows as the first release left them, with made-up times, for many devices and layers.

    Rows with the installation's own revision would spare a lookup the work of judging staleness.
    """
    native, widths = get_target("native"), range(256, 4096 + 1, 256)
    toolchain = replace(native.toolchain(), kernel_revision=FIRST_RELEASE)
    for hidden, ffn, experts, device in product(widths, widths, (8, 64, 128, 256), CATALOGUE):
        shape = Shape(experts, 8, 2 * hidden, ffn)
        for tokens in DEFAULT_TOKENS:
            config = native.complete(shape, native.default_config(device, shape, tokens))
            yield Entry(
                Key.of(device.name, shape, tokens), config, Origin.MEASURED,
                *(random.uniform(1e3, 2e3), config, *(random.uniform(1e3, 2e3) for _ in range(4))),
                toolchain, time.time(), f"{hidden}-{ffn}-{experts}",
            )  # fmt: skip


def lookup_path(key: Key) -> str:
    sizes = {"E": key.experts, "T": key.tokens, "H": key.hidden, "F": key.ffn}
    return "/v1/config?" + urlencode({"device": key.device, **sizes})


def costs_s(table: Path, database: Path) -> tuple[float, float, float]:
    """CPU time to import, export and load a table. In this process, so Python's start is out."""

    def command_s(*args: object) -> float:
        started = time.process_time()
        with redirect_stdout(io.StringIO()):
            build_app()([*map(str, args), "--db", str(database)], standalone_mode=False)
        return time.process_time() - started

    import_s = command_s("import", table)
    export_s = command_s("export", "--format", "json", "--out", table)
    started = time.process_time()
    with Store(database) as store:
        create_app(store)
    return import_s, export_s, time.process_time() - started


def cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


@contextmanager
def running(*args: object) -> Iterator[Server]:
    """Start `python ARGS PORT`, and wait for its first answer."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with httpx.Client(timeout=120) as http:
        started, quiet = time.perf_counter(), subprocess.DEVNULL
        command = [sys.executable, *map(str, args), str(port)]
        with psutil.Popen(command, stdout=quiet, stderr=quiet) as process:
            try:
                answer = None
                while answer is None:
                    if process.poll() is not None:
                        raise SystemExit(f"this ended before it served: {command}")
                    time.sleep(0.02)
                    with suppress(httpx.ConnectError):
                        answer = http.get(f"http://127.0.0.1:{port}/healthz").raise_for_status()
                yield Server(port, process, time.perf_counter() - started, cpu_s(process))
            finally:
                process.terminate()


def load(server: Server, paths: Sequence[str], expected: bytes) -> tuple[float, float]:
    """Ask for each path once. Returns requests per second, and the server's CPU us for each."""
    waiting = [f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode() for path in paths]
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        started, started_cpu_s = time.perf_counter(), cpu_s(server.process)
        for _ in range(CONNECTIONS):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            selector.register(connection, selectors.EVENT_READ, (connection, bytearray()))
            connection.sendall(waiting.pop())
        unanswered = len(paths)
        while unanswered:
            for ready, _ in selector.select():
                connection, answer = ready.data
                answer += (chunk := connection.recv(65536))
                if chunk and not answer.endswith(b"}"):
                    continue
                if expected not in answer:
                    raise SystemExit(f"a wrong answer: {answer!r}")
                answer.clear()
                unanswered -= 1
                if waiting:
                    connection.sendall(waiting.pop())
        elapsed_s, used_s = time.perf_counter() - started, cpu_s(server.process) - started_cpu_s
    return len(paths) / elapsed_s, used_s / len(paths) * 1e6


def follow_s(server: Server, database: Path, entry: Entry) -> float:
    """How long after another process commits a result the service answers with it."""
    with httpx.Client(base_url=f"http://127.0.0.1:{server.port}") as http, Store(database) as store:
        store.save_best(replace(entry, latency_us=random.uniform(500, 900)))
        stored, started = store.best(entry.key), time.perf_counter()
        while stored and http.get(lookup_path(entry.key)).json()["latency_us"] != stored.latency_us:
            time.sleep(0.005)
        return time.perf_counter() - started


def peak_mb(server: Server) -> float:
    """The most memory that the service has held, after its heaviest reads too (Linux)."""
    for path in ("/v1/table", "/v1/table?format=csv", "/dashboard/overview", "/metrics"):
        httpx.get(f"http://127.0.0.1:{server.port}{path}", timeout=300).raise_for_status()
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def measure(folder: Path, rounds: int, requests: int) -> Iterator[tuple[str, float, str, float]]:
    """Yields each figure as (name, value, "<=" or ">=", target)."""
    entries = list(islice(make_entries(), LARGE))
    gc.freeze()  # or the collector's walks over these would count against the commands
    costs: dict[str, dict[int, float]] = {"import": {}, "export": {}, "start-up": {}}
    with ExitStack() as stack:
        servers = {}
        for size in (SMALL, LARGE):
            write_table(Table(entries[:size]), table := folder / f"{size}.json")
            databases = [folder / f"{size}-{repeat}.db" for repeat in range(REPEATS)]
            spent = [costs_s(table, database) for database in databases]
            for name, column in zip(costs, zip(*spent, strict=True), strict=True):
                costs[name][size] = min(column)
            serve = ("-m", "moetune", "serve", "--db", databases[0], "--port")
            servers[size] = stack.enter_context(running(*serve))
        empty = stack.enter_context(running("-c", EMPTY_SERVER))

        results: dict[int, list[tuple[float, float]]] = {0: [], SMALL: [], LARGE: []}
        for size in islice(cycle(results), 3 * (rounds + 1)):
            if size:
                paths = [lookup_path(entries[random.randrange(size)].key) for _ in range(requests)]
                results[size].append(load(servers[size], paths, b'"match":"exact"'))
            else:
                results[size].append(load(empty, ["/healthz"] * requests, b"200 OK"))
        for size, found in results.items():
            del found[0]  # the warm-up
            rate, used_us = (statistics.median(column) for column in zip(*found, strict=True))
            name = f"/v1/config, {size:,} rows" if size else "empty FastAPI route"
            print(f"{name}: {rate:,.0f} requests/s, {used_us:.0f} us of CPU each")
        for name, by_size in costs.items():
            print(
                f"{name}, CPU time:", ", ".join(f"{s:.2f} s at {n:,}" for n, s in by_size.items())
            )

        def ratio(above: int, below: int, column: int) -> float:
            pairs = zip(results[above], results[below], strict=True)
            return statistics.median(a[column] / b[column] for a, b in pairs)

        yield "requests/s, over the empty route's", ratio(LARGE, 0, 0), ">=", 0.7
        yield "the same, by the server's CPU time", ratio(0, LARGE, 1), ">=", 0.7
        yield "CPU per lookup, 100,000 over 10,000 rows", ratio(LARGE, SMALL, 1), "<=", 1.25
        yield "start-up, s", servers[LARGE].start_s, "<=", 5
        yield "start-up, CPU s", servers[LARGE].start_cpu_s, "<=", 5
        yield "peak memory, MB", peak_mb(servers[LARGE]), "<=", 400
        delays_s = [follow_s(servers[LARGE], databases[0], entry) for entry in entries[:5]]
        yield "delay behind the database, s", max(delays_s), "<=", 1
    for name, by_size in costs.items():
        small, large = (by_size[size] / size for size in (SMALL, LARGE))
        yield f"{name}, CPU per row, 100,000 over 10,000", large / small, "<=", 1.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--requests", type=int, default=4000, help="for each server and round")
    options = parser.parse_args()
    random.seed(0)
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for name, value, sign, target in measure(Path(folder), options.rounds, options.requests):
            is_met = value >= target if sign == ">=" else value <= target
            missed |= not is_met
            verdict = "met" if is_met else "MISSED"
            print(f"{name:45} {value:8.2f}   target {sign} {target:<5} {verdict}")
    sys.exit(missed)


if __name__ == "__main__":
    main()
