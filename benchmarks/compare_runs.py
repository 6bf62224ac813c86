"""How much slower is one database's table than another's, for the same native layer?

    python benchmarks/compare_runs.py short.db long.db --shape 128,8,2048,768

Stored times come from different minutes, so the two winners of each token count are timed again,
in turns, on inputs that neither run has seen.
"""

import argparse
from functools import partial
from statistics import geometric_mean

from moetune.bench.contest import compete
from moetune.db.store import Store
from moetune.ops import reference
from moetune.spec import DEFAULT_TOKENS, Key
from moetune.targets.native import binding as native
from moetune.tuner.request import parse_shape
from moetune.tuner.routing import Routing
from moetune.tuner.workers.cuda import Card
from moetune.tuner.workers.workload import Workloads

SEED = 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("databases", nargs=2)
    parser.add_argument("--shape", required=True, type=parse_shape)
    args = parser.parse_args()
    card, shape, ratios = Card(), args.shape, []
    workloads = Workloads(shape, Routing(), SEED, card.device, card.place)
    for tokens in DEFAULT_TOKENS:
        contenders = {}
        for index, location in enumerate(args.databases):
            with Store(location, create=False) as store:
                config = store.best(Key.of(card.device.name, shape, tokens)).config
            contenders[f"moetune {index}"] = partial(native.bind, shape, config=config)
        work = workloads[tokens]
        error_of = partial(reference.output_error, expected=work.expected)
        outcome = compete(card, contenders, work.calls, error_of, shape.weights.tolerance)
        first_us, second_us = outcome.latency_us.values()
        ratios.append(first_us / second_us)
        print(f"T={tokens}: {first_us:.1f} us against {second_us:.1f} us, {ratios[-1]:.3f}")
    print(f"{card.device.name}: {geometric_mean(ratios):.4f} geomean, {max(ratios):.4f} at worst")


if __name__ == "__main__":
    main()
