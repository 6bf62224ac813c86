"""Starts the scripts of this folder, each in a process that has vLLM and our entry point."""

import json
import os
import subprocess
import sys
import tomllib
from importlib import util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
GROUP = "vllm.general_plugins"
SOURCES = Path(os.environ.get("ENGINE_SOURCES", "")).absolute()
INSTALLED = util.find_spec("vllm") is not None

needs_installed_vllm = pytest.mark.skipif(not INSTALLED, reason="needs vLLM")
needs_importable_vllm = pytest.mark.skipif(
    not INSTALLED and not ("ENGINE_SOURCES" in os.environ and (SOURCES / "imports").is_dir()),
    reason="needs vLLM, or ENGINE_SOURCES with vllm-imports.txt installed in its folder `imports`",
)


class Probe:
    """A running script, which saves a JSON document in the file that it is given first."""

    def __init__(self, script, folder, *arguments, **variables):
        folder.mkdir(parents=True)
        self._result, self._log = folder / "result.json", folder / "log.txt"
        path = [_lay_entry_point(folder), ROOT, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        path += [] if INSTALLED else [SOURCES, SOURCES / "imports"]
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, filter(None, path)))}
        local = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name(script), self._result, *arguments],
                env=os.environ | local | {"VLLM_NO_USAGE_STATS": "1"} | variables,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    @property
    def log(self):
        return self._log.read_text()

    def result(self):
        self._process.wait(600)
        assert self._result.exists(), self.log[-4000:]
        return json.loads(self._result.read_text())

    def stop(self):
        self._process.terminate()
        self._process.wait()


def declared_entry_point():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return project["entry-points"][GROUP]["moetune"]


def _lay_entry_point(folder):
    """What installing this checkout would register, whatever is installed."""
    metadata = folder / "site" / "moetune-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: moetune\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[{GROUP}]\nmoetune = {declared_entry_point()}\n")
    return metadata.parent
