import json
import random
from dataclasses import asdict, replace
from statistics import fmean, geometric_mean

import pytest

from benchmarks.search_quality import guided, random_search, ratios
from moetune.formats.sweep import read_sweep, write_sweep
from moetune.ops import get_op
from moetune.spec import Config, Shape
from moetune.spec.devices import find_device
from moetune.targets import get_target
from moetune.targets.engine.features import FEATURES
from moetune.tuner.search import Search, priors
from moetune.tuner.search.columns import KernelColumns
from moetune.tuner.search.fit import fit_prior
from moetune.tuner.search.priors import SWEEPS_DIR, shipped_prior

H100 = find_device("NVIDIA H100 80GB HBM3")
MIXTRAL = Shape(8, 2, 4096, 14336)
LARGE = {
    "BLOCK_SIZE_M": 128, "BLOCK_SIZE_N": 256, "BLOCK_SIZE_K": 64,
    "GROUP_SIZE_M": 16, "num_warps": 8, "num_stages": 4,
}  # fmt: skip


@pytest.fixture(scope="module")
def sweeps():
    return [read_sweep(file) for file in sorted(SWEEPS_DIR.glob("*.csv.gz"))]


@pytest.mark.slow
def test_twenty_trials_reach_the_optimum_on_a_shape_left_out(sweeps):
    for shape in {sweep.shape for sweep in sweeps}:
        prior = fit_prior([sweep for sweep in sweeps if sweep.shape != shape])
        for sweep in (sweep for sweep in sweeps if sweep.shape == shape):
            tried = guided(lambda _, prior=prior: prior, sweep, 20, 0)
            found = list(ratios(sweep, tried))
            assert {len(set(configs)) for configs in tried.values()} == {20}
            assert geometric_mean(found) < 1.007 and max(found) < 1.04
            assert geometric_mean(ratios(sweep, random_search(sweep, 20, 0))) > 1.007


@pytest.mark.slow
@pytest.mark.parametrize(("target", "files"), [("vllm", "*.csv.gz"), ("native", "native/*")])
def test_the_shipped_prior_is_the_fit_of_the_shipped_sweeps(target, files):
    fitted = fit_prior([read_sweep(file) for file in sorted(SWEEPS_DIR.glob(files))])
    shipped = shipped_prior(target)
    assert asdict(fitted.constants) == pytest.approx(asdict(shipped.constants), rel=0.02)
    for pair in fitted.effects.keys() | shipped.effects.keys():
        a, b = (prior.effects.get(pair, (0, 0, 0, 0)) for prior in (fitted, shipped))
        assert a == pytest.approx(b, abs=0.002)


@pytest.mark.parametrize(("experts", "top_k", "tokens"), [(128, 8, 1), (8, 2, 512), (4, 4, 130)])
def test_expected_row_tiles_match_sampled_routings(experts, top_k, tokens):
    rng = random.Random(0)

    def sampled():
        ids = [e for _ in range(tokens) for e in rng.sample(range(experts), top_k)]
        return sum(-(-ids.count(expert) // 64) for expert in range(experts))

    expected = fmean(sampled() for _ in range(100))
    assert get_op("experts").row_tiles(Shape(experts, top_k, 1, 1), tokens, 64) == pytest.approx(
        expected, rel=0.02
    )


@pytest.mark.parametrize(
    ("shape", "tokens", "worse"),
    [
        (MIXTRAL, 4096, {"GROUP_SIZE_M": 1}),  # an expert's weights overflow the L2
        (MIXTRAL, 4096, {"num_warps": 4}),  # the accumulator spills
        (MIXTRAL, 4096, {"BLOCK_SIZE_M": 16}),  # weights are read for too few rows
        (Shape(128, 8, 2048, 1024), 16, {"BLOCK_SIZE_M": 256, "BLOCK_SIZE_N": 128}),  # padding
    ],
)
def test_the_prior_knows_the_physics(shape, tokens, worse):
    tiles = KernelColumns(
        [FEATURES.kernels(Config(row), H100, shape)["gemms"] for row in (LARGE, LARGE | worse)]
    )
    good_us, bad_us = shipped_prior("vllm").predict(tiles, H100, shape, tokens).time_us
    assert bad_us > 1.02 * good_us


def test_the_command_writes_priors_that_name_no_shape(cli, tmp_path, monkeypatch, sweeps):
    few = dict(list(sweeps[0].measurements[512].items())[::7])
    write_sweep(replace(sweeps[0], measurements={512: few}), tmp_path / "own" / "few.csv")
    monkeypatch.setattr(priors, "SWEEPS_DIR", tmp_path / "own")
    report = cli.json("priors", tmp_path / "own", "--out", out := tmp_path / "priors.json")
    assert len(report["sweeps"]) == 1
    written = json.loads(out.read_text())["targets"]["vllm"]
    assert set(written) == {"constants", "effects", "fitted_on"}
    names = {setting.split("=")[0] for pair in written["effects"] for setting in pair.split()}
    assert names == {"block_m", "block_n", "k_bytes", "group", "stages", "warps"}


def test_the_command_refuses_what_is_no_sweep_and_writes_nothing(cli, tmp_path, monkeypatch):
    (bad := tmp_path / "notes.csv").write_text("a,b\n1,2\n")
    monkeypatch.setattr(priors, "SWEEPS_DIR", tmp_path)
    assert "no header" in cli.refused("priors", bad, "--out", out := tmp_path / "priors.json")
    assert not out.exists()


def test_a_native_sweep_is_searched_as_whole_configs():
    for file in SWEEPS_DIR.glob("native/*-e8-*"):
        sweep = read_sweep(file)
        for tokens in sweep.tokens:
            latencies_us = sweep.latencies_us(tokens)
            configs = list(latencies_us)
            search = Search(
                get_target("native"), H100, sweep.shape, tokens, configs[0], {"config": configs}
            )
            for _ in range(min(8, len(configs))):
                [config] = search.propose(1)
                search.tell(config, latencies_us[config])
            assert latencies_us[search.finalists(1)[0]] < 1.03 * min(latencies_us.values())
