"""Commands that run beside a test, and end with it."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


@contextmanager
def python(*args):
    command = [sys.executable, "-m", *map(str, args)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def service(db):
    with python("moetune", "serve", "--port", 0, "--db", db, "--json") as server:
        yield json.loads(server.stdout.readline())["url"]
