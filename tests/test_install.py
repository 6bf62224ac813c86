"""The package as users get it: outside the checkout, with no torch."""

import json
import shutil
import socket
import subprocess
import sys
import time
import tomllib
from itertools import chain

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.samples import FLAGS, H100

UV = [sys.executable, "-m", "uv"]


def call(*args, cwd=None):
    done = subprocess.run([str(arg) for arg in args], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(params=["wheel", "git"])
def installed(request, tmp_path, pytestconfig, monkeypatch):
    """The folder of programs in a new environment that holds moetune and its dependencies alone."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    root, source = pytestconfig.rootpath, tmp_path / "source"
    shutil.copytree(root / "moetune", source / "moetune")
    for file in (root / "pyproject.toml", root / ".gitignore", *root.glob("README.md")):
        shutil.copy(file, source)
    if request.param == "wheel":
        call(*UV, "build", "--wheel", "--out-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@invalid"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
            call(*git, *step)
        package = f"moetune @ git+{source.as_uri()}"
    programs, lock = tmp_path / "venv" / "bin", root / "requirements.lock"
    call(*UV, "venv", "--python", sys.executable, programs.parent)
    call(*UV, "pip", "install", "--python", programs / "python", "--constraints", lock, package)
    shutil.rmtree(source)
    return programs


def served(program, folder, path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([program, "serve", "--port", str(port)], cwd=folder) as server:
        try:
            for _ in range(600):
                assert server.poll() is None
                try:
                    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
                        http.get("/").raise_for_status()
                        return http.get(path).json()
                except httpx.ConnectError:
                    time.sleep(0.1)
            pytest.fail("the service did not start")
        finally:
            server.terminate()


@pytest.mark.slow
def test_replay_serve_lookup_export_and_import(installed, tmp_path):
    def moetune(*args):
        return json.loads(call(installed / "moetune", *args, "--json", cwd=tmp_path))

    (packages,) = installed.parent.glob("lib/*/site-packages")
    assert not {"torch", "triton"} & {path.name for path in packages.iterdir()}
    sweep = packages / "moetune" / "data" / "sweeps" / "h100-e128-h2048-f1024.csv.gz"
    result = moetune("tune", "--replay", sweep, "--trials", 5)["results"][0]
    tokens = result["tokens"]
    lookup = ["lookup", *FLAGS, "--tokens", tokens, "--device", H100.name]
    found = moetune(*lookup)
    assert (found["match"], found["config"]) == ("exact", result["config"])
    route = f"/v1/config?device={H100.name}&E=128&T={tokens}&H=2048&F=1024"
    assert served(installed / "moetune", tmp_path, route) == found
    moetune("export", "--format", "csv", "--out", "table.csv")
    assert moetune("import", "table.csv", "--db", "copy.db")["imported"] == 1
    assert moetune(*lookup, "--db", "copy.db") == found


def test_the_lock_pins_every_dependency(pytestconfig):
    root = pytestconfig.rootpath
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    lines = (root / "requirements.lock").read_text().splitlines()
    pins = dict(line.partition(" ;")[0].split("==") for line in lines)
    for text in chain(project["dependencies"], *project["optional-dependencies"].values()):
        wanted = Requirement(text)
        if (name := canonicalize_name(wanted.name)) != "moetune":
            assert name in pins and pins[name] in wanted.specifier, f"{text}: run `make lock`"
