"""How near the optimum each search gets on recorded sweeps that its priors never saw.

    python benchmarks/search_quality.py [--trials 20] [--seeds 10] [--target vllm] [SWEEP ...]

Every method measures the engine's default first, and only distinct configs count as trials. The
last method takes as many as the early stop lets it.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import fmean, geometric_mean

from moetune.cli.output import print_table
from moetune.formats.sweep import Sweep, read_sweep
from moetune.spec import Config, Status
from moetune.spec.devices import cautious_device
from moetune.targets import get_target
from moetune.tuner.search import Search, connect
from moetune.tuner.search.fit import fit_prior
from moetune.tuner.search.priors import SWEEPS_DIR, Prior, sweep_files
from moetune.tuner.stopping import StopRule

Tried = dict[int, list[Config]]  # by token count
Method = Callable[[Sweep, int, int], Tried]  # (sweep, trials, seed)


def candidates(sweep: Sweep, tokens: int) -> list[Config]:
    """What arithmetic on the device's limits leaves. Compile errors stay in, and cost a trial."""
    found = sweep.measurements[tokens].items()
    return [config for config, m in found if m.status != Status.OUT_OF_RESOURCES]


def default(sweep: Sweep, tokens: int) -> Config:
    """The target's default, or the first config of a sweep that lacks it."""
    device, recorded = cautious_device(sweep.device), sweep.measurements[tokens]
    target = get_target(sweep.target)
    whole = target.complete(sweep.shape, target.default_config(device, sweep.shape, tokens))
    config = Config({name: whole[name] for name in sweep.columns if name in whole})
    return config if config in recorded else next(iter(recorded))


def connected_searches(sampler: str, prior: Prior | None, sweep: Sweep, seed: int) -> list[Search]:
    problem = get_target(sweep.target), cautious_device(sweep.device), sweep.shape
    options = {"seed": seed, "prior": prior, "sampler": sampler}
    searches = [
        Search(*problem, t, default(sweep, t), {"config": candidates(sweep, t)}, **options)
        for t in sweep.tokens
    ]
    connect(searches)
    return searches


def search(
    sampler: str, prior_for: Callable[[Sweep], Prior | None], sweep: Sweep, trials: int, seed: int
) -> Tried:
    """The token counts take turns, as in a run."""
    tried = {tokens: [default(sweep, tokens)] for tokens in sweep.tokens}
    latencies_us = {tokens: sweep.latencies_us(tokens) for tokens in sweep.tokens}
    searches = connected_searches(sampler, prior_for(sweep), sweep, seed)
    for step in range(trials):
        for one in searches:
            configs = tried[one.tokens]
            configs += one.propose(1) if step else []
            one.tell(configs[-1], latencies_us[one.tokens].get(configs[-1]))
    return tried


def until_settled(prior: Prior, sweep: Sweep, seed: int) -> Tried:
    """The same, until the stop rule leaves no token count anything to try."""
    tried: Tried = {tokens: [] for tokens in sweep.tokens}
    latencies_us = {tokens: sweep.latencies_us(tokens) for tokens in sweep.tokens}
    rules = {one: StopRule(one) for one in connected_searches("model", prior, sweep, seed)}
    searching = True
    while searching:
        searching = False
        for one, rule in rules.items():
            for config in rule.propose(1) if tried[one.tokens] else [one.space.base]:
                searching = True
                tried[one.tokens].append(config)
                one.tell(config, latency_us := latencies_us[one.tokens].get(config))
                if latency_us is not None:
                    rule.note(latency_us)
    return tried


guided = partial(search, "model")
random_search = partial(search, "random", lambda _: None)


def ratios(sweep: Sweep, tried: Tried) -> Iterator[float]:
    """The best latency found over the optimum, at each token count."""
    for tokens, configs in tried.items():
        latencies_us = sweep.latencies_us(tokens)
        yield min(latencies_us.get(c, math.inf) for c in configs) / min(latencies_us.values())


def methods(sweeps: Sequence[Sweep]) -> dict[str, Method]:
    @cache
    def without(*ids: int) -> Prior:
        return fit_prior([sweep for sweep in sweeps if id(sweep) not in ids])

    def without_shape(sweep: Sweep) -> Prior:
        return without(*(id(other) for other in sweeps if other.shape == sweep.shape))

    return {
        "default alone": lambda sweep, _, seed: random_search(sweep, 1, seed),
        "random": random_search,
        "tpe": partial(search, "tpe", lambda _: None),
        "model, cost model unfitted": partial(guided, lambda _: Prior()),
        "model, sweep left out": partial(guided, lambda sweep: without(id(sweep))),
        "model, shape left out": partial(guided, without_shape),
        "the same, early stop": lambda s, _, seed: until_settled(without_shape(s), s, seed),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", type=Path, default=[SWEEPS_DIR])
    parser.add_argument("--target", default="vllm")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    every = {file.name.split(".")[0]: read_sweep(file) for file in sweep_files(args.sweeps)}
    sweeps = {name: sweep for name, sweep in every.items() if sweep.target == args.target}
    rows = []
    for name, method in methods(list(sweeps.values())).items():
        seeds = range(args.seeds)
        tried = [(s, [method(s, args.trials, seed) for seed in seeds]) for s in sweeps.values()]
        runs = [[list(ratios(sweep, one)) for one in own] for sweep, own in tried]
        trials = fmean(len(configs) for _, own in tried for one in own for configs in one.values())
        cells = [_summary(found) for found in runs]
        shown = cells if len(cells) <= 4 else []
        rows.append(
            (name, f"{trials:.0f}", *shown, _summary([run for found in runs for run in found]))
        )
    print_table(
        ("method", "trials", *(sweeps if len(sweeps) <= 4 else ()), "all"),
        rows,
        "Percent above the optimum: geomean (worst of any seed)",
    )


def _summary(runs: Sequence[Sequence[float]]) -> str:
    geomean = geometric_mean(ratio for run in runs for ratio in run)
    return f"{100 * (geomean - 1):.2f} ({100 * (max(map(max, runs)) - 1):.1f})"


if __name__ == "__main__":
    main()
