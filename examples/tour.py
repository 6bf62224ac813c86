"""Tune a layer, store the result, serve it, look it up and export it. This is `make run`.

Usage: python examples/tour.py FOLDER
"""

import json
import shlex
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

import httpx

from moetune.errors import NoGpuError
from moetune.spec.devices import local_device

MOETUNE = [sys.executable, "-m", "moetune"]
LAYER = ["--experts", "128", "--top-k", "8", "--hidden", "2048", "--ffn", "1024"]
SWEEP = files("moetune") / "data" / "sweeps" / "h100-e128-h2048-f1024.csv.gz"
SWEEP_DEVICE = "NVIDIA H100 80GB HBM3"


def moetune(*args):
    args = [str(arg) for arg in args]
    print(f"\n$ moetune {shlex.join(args)}", flush=True)
    if code := subprocess.run([*MOETUNE, *args]).returncode:
        sys.exit(code)


@contextmanager
def service(db):
    """An HTTP client for `moetune serve` on a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    args = ["serve", "--db", str(db), "--port", str(port)]
    print(f"\n$ moetune {shlex.join(args)} &", flush=True)
    server = subprocess.Popen([*MOETUNE, *args])
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
            deadline = time.monotonic() + 60
            while True:
                try:
                    client.get("/healthz").raise_for_status()
                    break
                except httpx.HTTPError as error:
                    if server.poll() is not None or time.monotonic() > deadline:
                        sys.exit(f"the service did not start: {error}")
                    time.sleep(0.1)
            yield client
    finally:
        server.terminate()
        server.wait()


def tune(db):
    """Returns the device, and how the times were had."""
    try:
        device = local_device().name
    except NoGpuError:
        how = f"replayed from a sweep of vLLM's kernel recorded on an {SWEEP_DEVICE}"
        print(f"No GPU found: times are {how}.")
        moetune("tune", "--replay", SWEEP, "--trials", 20, "--db", db)
        return SWEEP_DEVICE, how
    print(f"Tuning on the GPU: {device}.")
    moetune("tune", *LAYER, "--tokens", "512,2048,4096", "--db", db)
    return device, f"measured on this machine's {device}"


def main(folder):
    db = folder / "moetune.db"
    device, how = tune(db)
    moetune("list", "--db", db)
    moetune("lookup", *LAYER, "--tokens", 2048, "--device", device, "--db", db)
    with service(db) as client:
        key = {"device": device, "E": 128, "T": 2048, "H": 2048, "F": 1024}
        response = client.get("/v1/config", params=key).raise_for_status()
        print(f"\n$ curl '{response.url}'\n{json.dumps(response.json(), indent=2)}", flush=True)
    for format in ("json", "csv"):
        moetune("export", "--format", format, "--out", folder / f"table.{format}", "--db", db)
    print(f"\nDone. The results in {folder} were {how}.")
    print(f"For the dashboard: {shlex.join([*MOETUNE, 'serve', '--db', str(db)])}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out/tour"))
