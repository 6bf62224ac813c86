import random

import pytest

from moetune.spec import Config
from moetune.tuner.finals import decide, is_clear

A, B, C = (Config({"block": size}) for size in (1, 2, 3))


def rounds(seed, true_us, jitter, count=30):
    """Samples from a card whose speed wanders by several percent between rounds."""
    rng = random.Random(seed)
    paces = [rng.uniform(1, 1.08) for _ in range(count)]
    return {c: [us * pace * rng.gauss(1, jitter) for pace in paces] for c, us in true_us.items()}


@pytest.mark.parametrize("jitter", [0.002, 0.01, 0.03])
def test_equal_configs_tie(jitter):
    equal = dict.fromkeys((A, B, C), 500)
    verdicts = [decide(rounds(seed, equal, jitter), A).verdict for seed in range(200)]
    assert verdicts.count("tie") >= (200 if jitter < 0.02 else 196)


def interrupted_rounds(seed, true_us, share, count):
    """Samples from a shared card: a share of them includes another process's turn of 2 ms."""
    rng = random.Random(seed)
    return {
        config: [us * rng.gauss(1, 0.003) + 2000 * (rng.random() < share) for _ in range(count)]
        for config, us in true_us.items()
    }


@pytest.mark.parametrize("count", [6, 15, 60])
@pytest.mark.parametrize("share", [0.1, 0.4])
def test_equal_configs_tie_on_a_shared_card(share, count):
    equal = dict.fromkeys((A, B, C), 100)
    samples = (interrupted_rounds(seed, equal, share, count) for seed in range(200))
    assert {decide(one, A).verdict for one in samples} == {"tie"}


def test_a_real_gain_wins_on_a_shared_card():
    for seed in range(50):
        decision = decide(interrupted_rounds(seed, {A: 100, B: 90}, 0.1, 60), A)
        assert (decision.winner, decision.verdict) == (B, "faster")


def test_a_small_real_gain_wins_despite_drift():
    for seed in range(50):
        decision = decide(rounds(seed, {A: 500, B: 487, C: 520}, 0.005), A)
        assert (decision.winner, decision.verdict) == (B, "faster")
        assert decision.latencies_us[B] / decision.latencies_us[A] == pytest.approx(
            0.974, abs=0.006
        )


def test_a_gain_below_one_percent_keeps_the_incumbent():
    assert decide(rounds(0, {A: 500, B: 496}, 0), A).winner == A


def test_without_an_incumbent_the_fastest_wins():
    decision = decide(rounds(0, {A: 500, B: 499}, 0), None)
    assert (decision.winner, decision.verdict) == (B, "new")


@pytest.mark.parametrize(
    ("true_us", "jitter", "count", "clear"),
    [
        ({A: 500, B: 500}, 0.001, 15, True),
        ({A: 500, B: 500}, 0.001, 9, False),
        ({A: 500, B: 493}, 0.02, 30, False),
        ({A: 500, B: 400}, 0.02, 15, True),
        ({A: 500, B: 400, C: 402}, 0.02, 15, False),
    ],
)
def test_finals_are_clear_once_every_close_gap_is_known_well(true_us, jitter, count, clear):
    assert all(is_clear(rounds(seed, true_us, jitter, count)) == clear for seed in range(20))
