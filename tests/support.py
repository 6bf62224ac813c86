"""The machinery behind the shared fixtures."""

import json
import os
import shutil
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass
class Finished:
    code: int
    out: str
    err: str


class Cli:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *args):
        from moetune.cli import main

        self._capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(arg) for arg in args])
        return Finished(ended.value.code or 0, *self._capsys.readouterr())

    def json(self, *args):
        done = self(*args, "--json")
        assert done.code == 0, done.err
        return json.loads(done.out)

    def refused(self, *args):
        """The message of a command that must end as bad input."""
        done = self(*args)
        assert done.code == 2, done
        if "--json" in args:
            assert json.loads(done.out).keys() == {"error", "exit_code"}
        else:
            assert done.out == ""
        return done.err


@dataclass
class Postgres:
    folder: Path

    def connect(self):
        import psycopg

        return psycopg.connect(
            host=str(self.folder), port=5432, user="moetune", dbname="postgres", autocommit=True
        )

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql://moetune@/{name}?host={self.folder}&port=5432"


def _postgres_programs():
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    if any(found):
        return Path(next(filter(None, found))).resolve().parent
    if os.environ.get("CI"):
        pytest.fail("PostgreSQL's server programs are not installed")
    pytest.skip("needs PostgreSQL's server programs (Debian: apt-get install postgresql)")


@contextmanager
def postgres_server():
    """A throwaway server that listens only on a socket in its own folder."""
    psycopg = pytest.importorskip("psycopg")
    programs = _postgres_programs()
    # Not under pytest's folder, which another user cannot enter and is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="moetune-pg-") as folder:
        how = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(folder, "nobody")
            how["user"] = "nobody"
        data = ["-D", f"{folder}/data"]
        options = ["-U", "moetune", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run([programs / "initdb", *data, *options], check=True, **how)
        options = ["-k", folder, "-h", "", "-p", "5432", "-F", "-c", "log_min_messages=panic"]
        process = subprocess.Popen([programs / "postgres", *data, *options], **how)
        try:
            server, deadline = Postgres(Path(folder)), time.monotonic() + 60
            while True:
                try:
                    server.connect().close()
                    break
                except psycopg.OperationalError:
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise
                    time.sleep(0.05)
            yield server
        finally:
            process.send_signal(2)  # a fast shutdown, which does not wait for clients
            process.wait(60)
