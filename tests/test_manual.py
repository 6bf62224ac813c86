"""The manual: its examples that need no GPU run as a reader would paste them."""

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
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MOST_WORDS = 16_000

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


def examples(page):
    return re.findall(r"```sh no-gpu\n(.*?)```", page.read_text(), re.DOTALL)


def run_examples(page, folder):
    """Run the page's examples in order, in one shell, and return what they print."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        script = "".join(examples(page)).replace("8000", str(probe.getsockname()[1]))
    done = subprocess.run(
        ["bash", "-ec", f"trap 'jobs -p | xargs -r kill; wait' EXIT\n{script}"],
        cwd=folder,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@needs_curl
def test_the_readme_tunes_serves_and_exports(tmp_path):
    printed = run_examples(ROOT / "README.md", tmp_path)
    assert re.search(r'"match": ?"exact"', printed)
    assert len(json.loads((tmp_path / "table.json").read_text())["entries"]) == 5
    (table,) = (tmp_path / "tables").glob("*.json")
    assert table.name == "E=128,N=1024,device_name=NVIDIA_H100_80GB_HBM3.json"


PRINTED = {
    "database.md": r"live\.db\.replaced-1",
    "fleet.md": r'"match": ?"exact"',
    "grouped-mm.md": r"default",
    "models.md": r"--experts 128 --top-k 8 --hidden 2048 --ffn 768",
    "service.md": r'"added": ?5',
    "tables.md": r'"shipped": ?true',
    "tuning.md": r"replayed",
}


@pytest.mark.slow
@needs_curl
@pytest.mark.parametrize("page", [p for p in PAGES[1:] if examples(p)], ids=lambda page: page.name)
def test_each_pages_examples_do_what_it_says(page, tmp_path):
    assert re.search(PRINTED[page.name], run_examples(page, tmp_path))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_between_pages_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / file if file else page
            assert linked.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors(linked), f"{page.name} links to {file}#{anchor}"


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= MOST_WORDS
