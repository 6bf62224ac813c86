"""Sample results, and moetune's commands as real processes."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

import moetune
from moetune.formats.json_table import to_document
from moetune.spec import Config, Entry, Key, Origin, Shape, Toolchain
from moetune.spec.devices import find_device
from moetune.table import Table

TOKEN = "correct-horse-battery"
AUTH = {"Authorization": f"Bearer {TOKEN}"}
H100, H200 = find_device("NVIDIA H100 80GB HBM3"), find_device("NVIDIA H200")
SHAPE = Shape(128, 8, 2048, 1024)
SWEEPS = Path(moetune.__file__).parent / "data" / "sweeps"
SWEEP = SWEEPS / "h100-e128-h2048-f1024.csv.gz"
ODD_NAME = "<img src=x onerror=window.ran=1>\"}\\'; DROP TABLE results; --"


def config(block_m=16, **changes):
    sizes = {"BLOCK_SIZE_M": block_m, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
    return Config(sizes | {"num_warps": 4, "num_stages": 3} | changes)


def key(tokens=16, device=H100.name, shape=SHAPE):
    return Key.of(device, shape, tokens, "vllm")


def entry(tokens=16, latency_us=5000.0, block_m=16, device=H100.name, triton="3.6.0"):
    return Entry(
        key(tokens, device), config(block_m), Origin.MEASURED, latency_us, default_us=6000.0,
        floor_us=300.0, noise_us=10.0, toolchain=Toolchain(triton), created_at=1.7e9,
    )  # fmt: skip


def for_runtime(*rows):
    """The rows as a client holds them."""
    return tuple(
        Entry(row.key, row.config, row.origin, row.latency_us, toolchain=row.toolchain)
        for row in rows
    )


def document(*entries, devices=()):
    return to_document(Table(entries, devices))


def question(tokens=16, device=H100.name, **more):
    return {"device": device, "E": 128, "T": tokens, "H": 2048, "F": 1024} | more


def report(*keys, count=1):
    return {"misses": [one._asdict() | {"count": count} for one in keys]}


def eventually(check, timeout_s=60):
    """The first true value that `check` gives."""
    deadline = time.monotonic() + timeout_s
    while not (value := check()):
        assert time.monotonic() < deadline, f"not within {timeout_s} s"
        time.sleep(0.02)
    return value


@contextmanager
def command(*args, log, token=TOKEN):
    """A running `moetune ...`, whose stderr goes to the file `log`."""
    with log.open("a") as stderr:
        process = subprocess.Popen(
            [sys.executable, "-m", "moetune", *map(str, args)],
            env=os.environ | {"MOETUNE_TOKEN": token},
            stdout=subprocess.PIPE,
            stderr=stderr,
        )
    with process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(20)
            finally:
                process.kill()


@dataclass
class Running:
    url: str
    process: subprocess.Popen
    http: httpx.Client
    log: Path


@contextmanager
def serving(database, folder, *options):
    log = folder / "serve.log"
    with command("serve", "--db", database, "--port", 0, "--json", *options, log=log) as process:
        line = process.stdout.readline()
        assert line, log.read_text()
        url = json.loads(line)["url"]
        with httpx.Client(base_url=url, headers=AUTH, timeout=60) as http:
            yield Running(url, process, http, log)
