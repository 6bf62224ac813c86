"""The README's examples that need no GPU, run as a reader would paste them."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_examples_run_in_order(tmp_path):
    blocks = re.findall(r"```sh no-gpu\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        script = "".join(blocks).replace("8000", str(probe.getsockname()[1]))
    (tmp_path / "moetune").mkdir()
    (tmp_path / "moetune" / "data").symlink_to(ROOT / "moetune" / "data")
    done = subprocess.run(
        ["bash", "-ec", f"trap 'kill $(jobs -p); wait' EXIT\n{script}"],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r'"match": ?"exact"', done.stdout)
    assert len(json.loads((tmp_path / "table.json").read_text())["entries"]) == 5
    (table,) = (tmp_path / "tables").glob("*.json")
    assert table.name == "E=128,N=1024,device_name=NVIDIA_H100_80GB_HBM3.json"


def test_every_link_between_pages_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
