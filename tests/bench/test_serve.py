"""`bench serve` with real processes, on a stand-in for vLLM."""

import json
import os
from pathlib import Path
from statistics import geometric_mean

import pytest

from moetune.bench.seeded_model import model_config

STAND_IN = Path(__file__).with_name("stand_in")
SIZES = [[1, 16, 128], [16, 16, 64], [256, 16, 32], [16, 2048, 1]]


@pytest.fixture
def flags(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(STAND_IN), str(STAND_IN.parents[2])]))
    monkeypatch.setenv("MOETUNE_PLUGIN", "kernels")  # which must not reach the default arm

    def with_options(**options):
        engine_args = json.dumps({"journal": str(tmp_path / "journal"), **options})
        return "bench", "serve", "--out", tmp_path / "out", "--engine-args", engine_args

    return with_options


def events(tmp_path, kind):
    journal = map(json.loads, (tmp_path / "journal").read_text().splitlines())
    return [event for event in journal if event["event"] == kind]


def test_both_arms_run_the_same_model_and_loads(cli, flags, tmp_path):
    found = cli.json(*flags(max_num_seqs=300), "--dtype", "fp8_block", "--layers", 2)
    ours, default = events(tmp_path, "start")
    assert (ours["ours"], default["ours"]) == (True, False)
    assert (ours["config"], ours["options"]) == (default["config"], default["options"])
    assert ours["config"]["num_hidden_layers"] == 2
    assert ours["config"]["quantization_config"]["weight_block_size"] == [128, 128]
    assert ours["options"]["max_num_seqs"] == 300
    assert "moe_backend" not in default["options"]
    loads = [(event["ours"], event["size"]) for event in events(tmp_path, "load")]
    assert loads == [(arm, size) for arm in (True, False) for size in SIZES * 4]
    for row, tokens in zip(found["results"], (128, 1024, 8192, 32768), strict=True):
        best = {arm: min(samples) for arm, samples in row["samples_s"].items()}
        assert best["moetune"] >= 0.02
        assert best["default"] >= 0.08
        assert row["speedup"] == best["default"] / best["moetune"]
        assert row["tokens_per_s"]["default"] == tokens / best["default"]
    ratios = [row["speedup"] for row in found["results"]]
    assert found["speedup"] == {"geomean": geometric_mean(ratios), "worst": min(ratios)}
    assert found["first_tokens_agree"] == 1
    text = (tmp_path / "out" / "serve.txt").read_text()
    assert "default: vllm.TritonExperts in 2 layers" in text
    assert "warm-up took 3.0 s" in text
    for start in (ours, default):
        with pytest.raises(ProcessLookupError):
            os.kill(start["pid"], 0)


@pytest.mark.parametrize("dtype", ["fp8_channel", "fp8_tensor", "int4_g32", "int4_g128", "mxfp4"])
def test_a_seeded_models_config_announces_its_format(cli, tmp_path, dtype):
    (tmp_path / "config.json").write_text(json.dumps(model_config(dtype=dtype, layers=2)))
    assert f'"dtype": "{dtype}"' in json.dumps(cli.json("plan", "--model", tmp_path))


def test_arms_together_take_turns_and_other_tokens_fail_the_run(cli, flags, tmp_path):
    result = cli(*flags(fault="wrong"), "--together", "--model", "gpt-oss-120b", "--layers", 3)
    model = events(tmp_path, "start")[0]["config"]
    assert (model["num_local_experts"], len(model["layer_types"])) == (128, 3)
    assert result.code == 1
    assert "only 0% of the first tokens agree" in result.err
    timed = [event["ours"] for event in events(tmp_path, "load")[8:]]
    assert timed == [True, False] * 4 + [False, True] * 4 + [True, False] * 4
    assert (tmp_path / "out" / "serve.json").exists()


@pytest.mark.parametrize(
    ("fault", "cause"), [("declined", "moetune: vllm.TritonExperts"), ("crash", "do not fit")]
)
def test_nothing_is_timed_unless_our_kernels_run(cli, flags, tmp_path, fault, cause):
    result = cli(*flags(fault=fault))
    assert result.code == 1
    assert cause in result.err.splitlines()[-1]
    assert events(tmp_path, "load") == []


def test_bad_input(cli, flags, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert "from 1 to 48" in cli.refused(*flags(), "--layers", 49)
    assert "dtype must be" in cli.refused(*flags(), "--dtype", "int3")
    assert "cannot be made in nvfp4" in cli.refused(*flags(), "--dtype", "nvfp4")
    assert "num_hidden_layers" in cli.refused(*flags(), "--model", tmp_path)
    assert "not valid JSON" in cli.refused(*flags(), "--engine-args", "{")
    assert "JSON object" in cli.refused(*flags(), "--engine-args", "[]")
    assert not (tmp_path / "out").exists()
