import math
import random
from itertools import product

import numpy as np
import optuna
import pytest

from moetune.spec import Config, Device, Key, Shape
from moetune.spec.devices import cautious_device, find_device
from moetune.targets import get_target
from moetune.tuner.request import SAMPLERS
from moetune.tuner.search import Search, connect
from moetune.tuner.search.part import Part
from moetune.tuner.search.priors import Prior
from moetune.tuner.search.surrogate import Surrogate

H100 = find_device("NVIDIA H100 80GB HBM3")
NATIVE, VLLM = get_target("native"), get_target("vllm")
SHAPE = Shape(128, 8, 2048, 1024)
FIELDS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
ROWS = [
    Config(dict(zip(FIELDS, values, strict=True)))
    for values in product((16, 32, 64), (64, 128), (64, 128), (1, 16), (4, 8), (2, 3, 4))
]


def engine_search(tokens=128, **options):
    return Search(VLLM, H100, SHAPE, tokens, ROWS[0], {"tile": ROWS}, **options)


def drive(search, measure, trials):
    tried = []
    while len(tried) < trials and (proposed := search.propose(1)):
        search.tell(proposed[0], measure(proposed[0]))
        tried += proposed
    return tried


def gemms(name):
    fields = [f"{name}_{field}" for field in ("block_m", "block_n", "block_k", "stages", "warps")]
    sizes = product((16, 32, 64), (64, 128), (64, 128), (3, 4), (4, 8))
    return [Config(dict(zip(fields, values, strict=True))) for values in sizes]


PARTS = {
    "sched": [Config({"sched_block": 64, "sched_threads": threads}) for threads in (128, 256, 512)],
    "up": gemms("up"),
    "down": gemms("down"),
}
BUNDLE = PARTS["sched"][0] | PARTS["up"][0] | PARTS["down"][0]


def bundle_search(**options):
    return Search(NATIVE, H100, SHAPE, 256, BUNDLE, PARTS, prior=Prior(), **options)


def has(config, choice):
    return config | choice == config


def layer_us(config):
    """Fastest, at 505 us, with 512 threads, up 32 x 128 with 4 stages, and down 16 x 64."""
    up = abs(math.log2(config["up_block_m"] / 32)) + (config["up_block_n"] != 128)
    down = math.log2(config["down_block_m"] / 16) + (config["down_block_n"] != 64)
    up += config["up_stages"] != 4
    return 2560 / config["sched_threads"] + 330 * 1.04**up + 170 * 1.05**down


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_config_is_proposed_once_and_the_fastest_leads(sampler):
    rng = random.Random(0)
    latencies_us = {row: rng.choice([None, rng.uniform(500, 900), 700.0]) for row in ROWS}
    search = engine_search(sampler=sampler)
    tried = drive(search, latencies_us.get, 1000)
    assert len(tried) == len(ROWS) and set(tried) == set(ROWS)
    ran = sorted(filter(None, latencies_us.values()))
    assert [latencies_us[config] for config in search.finalists(5)] == ran[:5]
    assert search.study.best_value == ran[0]


def test_proposing_again_gives_the_same_open_trials_and_a_seed_repeats():
    search = engine_search(seed=3)
    first = search.propose(12)
    assert len(set(first)) == 12
    assert first == search.propose(12) == engine_search(seed=3).propose(12)
    assert len(search.study.trials) == 12
    search.tell(first[5], 600.0)
    assert first[5] not in search.propose(len(ROWS))


def test_optuna_can_drive_the_sampler_itself():
    study = engine_search().study
    space = {"tile": optuna.distributions.IntDistribution(0, len(ROWS) - 1)}
    for number in range(30):
        study.tell(study.ask(space), 600.0 + number)
    assert len({trial.params["tile"] for trial in study.trials}) == 30


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_what_is_proposed_is_what_the_study_sampled(sampler, monkeypatch):
    search = engine_search(sampler=sampler)
    monkeypatch.setattr(search.sampler, "sample_relative", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        search.propose(1)


def test_tpe_learns_what_random_search_does_not():
    def late_mean_us(sampler):
        tried = drive(bundle_search(sampler=sampler), layer_us, 40)
        return np.mean([layer_us(config) for config in tried[20:]])

    assert late_mean_us("tpe") < late_mean_us("random") - 10


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_config_outside_the_space_can_win_but_its_fields_never_spread(sampler):
    incumbent = ROWS[0] | {"down_BLOCK_SIZE_N": 256, "BLOCK_SIZE_K": 32}
    search = engine_search(sampler=sampler)
    search.tell(incumbent, 400.0)
    assert set(drive(search, lambda _: 600.0, 1000)) == set(ROWS)
    assert search.finalists(1) == [incumbent]


@pytest.mark.parametrize("latency_us", [None, math.nan, math.inf, 0.0, -1.0])
def test_a_trial_without_a_real_time_is_no_finalist(latency_us):
    search = engine_search()
    search.tell(ROWS[0], latency_us)
    assert search.finalists(3) == []
    assert len(search.propose(len(ROWS))) == len(ROWS) - 1


def test_parts_are_varied_one_at_a_time_and_combined_under_noise():
    rng = random.Random(1)
    search = bundle_search()
    search.tell(BUNDLE, layer_us(BUNDLE))
    for config in search.propose(40):
        assert sum(not has(config, choices[0]) for choices in PARTS.values()) == 1
    tried = drive(search, lambda config: layer_us(config) * rng.gauss(1, 0.003), 60)
    assert len(set(tried)) == 60
    assert layer_us(search.finalists(3)[0]) == 505


def test_the_best_of_each_part_is_a_finalist_though_never_measured_together():
    search = bundle_search()
    up, down = PARTS["up"][9], PARTS["down"][20]
    for config, latency_us in ((BUNDLE, 600.0), (BUNDLE | up, 560.0), (BUNDLE | down, 570.0)):
        search.tell(config, latency_us)
    assert search.finalists(2) == [BUNDLE | up | down, BUNDLE | up]


def test_a_failure_bars_only_the_part_that_had_never_run():
    search = bundle_search()
    search.tell(BUNDLE, layer_us(BUNDLE))
    broken = PARTS["up"][21]
    search.tell(BUNDLE | broken, None)
    tried = drive(search, layer_us, 300)
    assert not any(has(config, broken) for config in tried)
    assert layer_us(search.finalists(1)[0]) == 505


def test_the_search_goes_on_when_its_base_fails():
    def measure(config):
        return None if has(config, PARTS["down"][0]) else layer_us(config)

    search = bundle_search()
    search.tell(BUNDLE, None)
    drive(search, measure, 4)
    assert measure(search.finalists(1)[0]) is not None


def test_a_neighbours_winner_is_tried_early_and_a_strangers_is_not():
    unlikely = engine_search().propose(len(ROWS))[-1]
    near = Key.of(H100.name, SHAPE, 96, "vllm")
    imported = Key("NVIDIA_H100_80GB_HBM3", 128, 128, None, 1024, None, target="sglang")
    for key, config, latency_us in (
        (near, unlikely, 500.0),
        (imported, unlikely | {"USE_TMA": False}, None),
    ):
        assert unlikely in engine_search(known=[(key, config, latency_us)]).propose(5)
    for change in ({"tokens": 4096}, {"dtype": "fp8_block"}, {"target": "native"}):
        known = [(near._replace(**change), unlikely, 500.0)]
        assert engine_search(known=known).propose(20) == engine_search().propose(20)


def test_a_token_count_starts_from_what_its_neighbour_learnt():
    def measure(config):
        return 600.0 if config["num_warps"] == 8 and config["BLOCK_SIZE_K"] == 64 else 680.0

    taught, pupil, alone = engine_search(96), engine_search(128), engine_search(128)
    connect([taught, pupil])
    drive(taught, measure, 30)
    assert (measure(pupil.propose(1)[0]), measure(alone.propose(1)[0])) == (600, 680)


def test_a_compile_cost_makes_token_counts_share_binaries():
    def binaries(compile_cost):
        searches = [engine_search(tokens) for tokens in (1, 16, 256, 4096)]
        connect(searches, compile_cost)
        rounds = (drive(search, lambda _: 600.0, 1) for _ in range(12) for search in searches)
        return len({config for tried in rounds for config in tried})

    assert binaries(8) < 0.75 * binaries(0)


@pytest.mark.parametrize("target", ["native", "vllm", "sglang"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp8_block"])
@pytest.mark.parametrize(
    ("device", "experts", "tokens"),
    [("NVIDIA H200", 256, 1), ("AMD Instinct MI300X", 8, 2**20), ("Unheard-of GPU", 2, 48)],
)
def test_proposals_are_legal_for_every_target_and_device(target, dtype, device, experts, tokens):
    device, shape = cautious_device(device), Shape(experts, 2, 1024, 384, dtype)
    rules = get_target(target)
    base = rules.complete(shape, rules.default_config(device, shape, tokens))
    search = Search(rules, device, shape, tokens, base, rules.search_space(device, shape, tokens))
    with np.errstate(all="raise", under="ignore"):
        search.tell(base, 100.0)
        tried = drive(search, lambda _: 101.0, 8)
    assert len({base, *tried}) == 9
    for config in tried:
        rules.check_config(config, device, shape)


def test_the_incremental_posterior_is_the_textbook_one():
    part = Part(ROWS, Prior(), VLLM.tile_features, H100, SHAPE, 128)
    surrogate, seen = Surrogate([part]), [3, 40, 77, 100]
    # Each is faster than expected, so that none is discounted as an outlier.
    misses = np.array([0.10, 0.06, 0.04, 0.01])
    for i, miss in zip(seen, misses, strict=True):
        surrogate.observe((i,), part.time_us[i] * math.exp(miss))
    hints = np.linspace(-0.02, 0.02, len(ROWS))
    cross = np.array([part.covariance(i) for i in seen])
    gram = cross[:, seen] + 1 + surrogate.noise**2 * np.eye(len(seen))
    expected = hints + np.linalg.solve(gram, misses - hints[seen]) @ cross
    assert surrogate.errors_given(np.append(hints, 0))[:-1] == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(("noise", "low", "high"), [(0.002, 0, 0.006), (0.025, 0.015, 0.04)])
def test_the_noise_is_learnt_from_the_trials(noise, low, high):
    rng = random.Random(2)
    part = Part(ROWS, Prior(), VLLM.tile_features, H100, SHAPE, 128)
    surrogate = Surrogate([part])
    for _ in range(100):
        i = rng.randrange(8)
        surrogate.observe((i,), part.time_us[i] * rng.gauss(1, noise))
    assert low < surrogate.noise < high


def test_trials_overrule_a_prior_that_is_badly_wrong():
    sizes = {"up_block_n": 64, "down_block_n": 32}
    rest = {"block_m": 64, "block_k": 64, "stages": 3, "warps": 4}

    def choice(gemm, block_n):
        return Config({f"{gemm}_{name}": n for name, n in (rest | {"block_n": block_n}).items()})

    space = {gemm: [choice(gemm, n) for n in (16, 32, 64, 128, 256)] for gemm in ("up", "down")}
    base, best = choice("up", 16) | choice("down", 16), choice("up", 64) | choice("down", 32)

    def measure(config):
        return 180 + 18 * sum(abs(math.log2(config[name] / sizes[name])) for name in sizes)

    device = Device("Tiny GPU", "sm_90", 8, 2**17, 2**9, 1.0, 10.0)
    search = Search(NATIVE, device, Shape(4, 2, 16, 16), 8, base, space)
    search.tell(base, measure(base))
    assert best in drive(search, measure, 25)
    assert search.finalists(1) == [best]
