import json
from pathlib import Path

import pytest

import moetune
from tests.samples import FLAGS

SWEEP = Path(moetune.__file__).parent / "data/sweeps/h100-e128-h2048-f1024.csv.gz"
NAME = "E=128,N=1024,device_name=NVIDIA_H100_80GB_HBM3.json"


def test_a_pasted_warning_is_tuned_into_the_file_that_it_names(cli, tmp_path):
    layer = [f"Using default MoE config. Not found at /a/{NAME}", "--hidden", 2048, "--top-k", 8]
    search = ["--replay", SWEEP, "--tokens", 16, "--trials", 3]
    report = cli.json("tune", *layer, *search, "--save-dir", tmp_path)
    assert json.loads((tmp_path / NAME).read_text())["16"] == report["results"][0]["config"]


def test_the_warning_says_whose_kernel_to_tune(cli):
    line = f"Using default MoE kernel config. Not found at /a/{NAME}"
    message = cli.refused("tune", line, "--hidden", 2048, "--top-k", 8, "--unordered")
    assert "sglang target has no unordered variant" in message


@pytest.mark.parametrize(
    ("folder", "cause"), [("new", "add --target vllm or sglang"), ("file", "is a file")]
)
def test_what_could_not_be_saved_is_refused_before_tuning(cli, tmp_path, folder, cause):
    (tmp_path / "file").touch()
    assert cause in cli.refused("tune", *FLAGS, "--top-k", 8, "--save-dir", tmp_path / folder)
