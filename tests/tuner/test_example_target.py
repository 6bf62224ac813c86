"""The package in examples/custom_target, found through its entry point."""

import os
import subprocess
import sys
import tomllib

import httpx
import pytest

from moetune import targets
from moetune.db.store import Store
from moetune.kernels.checks import INTERPRETER
from tests.tuner.processes import ROOT, service

PACKAGE = ROOT / "examples" / "custom_target"
# No tile divides these sizes.
LAYER = "--experts", 3, "--top-k", 2, "--hidden", 72, "--ffn", 40, "--dtype", "fp16"


@pytest.fixture
def importable(monkeypatch):
    monkeypatch.syspath_prepend(PACKAGE)
    monkeypatch.setattr(targets, "_loaded", dict(targets._loaded))
    targets._installed.cache_clear()
    yield
    targets._installed.cache_clear()


@pytest.fixture
def installed(importable, tmp_path, monkeypatch):
    """The metadata that pip would write from the package's pyproject.toml."""
    project = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]
    (info := tmp_path / "site" / "sorted_gemm-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
    [(group, points)] = project["entry-points"].items()
    lines = [f"[{group}]", *(f"{name} = {place}" for name, place in points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (ROOT, PACKAGE, info.parent))))


def test_it_is_tuned_stored_looked_up_and_served(installed, on_host, cli):
    problem = *LAYER, "--target", "sorted-gemm", "--tokens", 50
    report = cli.json("tune", *problem, "--trials", 3)
    [result] = report["results"]
    assert (result["statuses"], report["sampler"]) == ({"ok": 3}, "tpe")
    found = cli.json("lookup", *problem, "--device", INTERPRETER.name)
    assert (found["match"], found["config"]) == ("exact", result["config"])
    with Store() as store:
        [entry] = store.table().entries
    assert entry.toolchain.kernel_revision == targets.get_target("sorted-gemm").revision()
    query = {"device": INTERPRETER.name, "target": "sorted-gemm", "dtype": "fp16"}
    query |= {"E": 3, "top_k": 2, "H": 72, "F": 40, "T": 50}
    with service(os.environ["MOETUNE_DB"]) as url:
        served = httpx.get(f"{url}/v1/config", params=query, timeout=60).json()
    assert (served["match"], served["config"]) == ("exact", result["config"])


def test_its_module_names_it_where_it_is_not_installed(importable, on_host, cli, tmp_path):
    (ids := tmp_path / "ids.csv").write_text("0,1\n2,-1\n")
    flags = *LAYER, "--tokens", 5, "--trials", 1, "--routing", ids, "--target"
    assert "target must be one of" in cli.refused("tune", *flags, "sorted-gemm")
    place = "sorted_gemm.target:TARGET"
    assert "tile features" in cli.refused("tune", *flags, place, "--sampler", "model")
    assert "takes silu" in cli.refused("tune", *flags, place, "--activation", "gelu")
    report = cli.json("tune", *flags, place)
    assert (report["target"], report["results"][0]["statuses"]) == ("sorted-gemm", {"ok": 1})


@pytest.mark.slow
def test_its_kernel_compiles_for_an_h100():
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PACKAGE)]))
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    command = [sys.executable, "-m", "tests.tuner.compile_example"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["mma.sync", "wgmma"]), done.stderr
