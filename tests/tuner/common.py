"""The shipped sweeps, and the fake GPU's layer: its configs and how long each truly takes."""

import mmap
from pathlib import Path
from types import SimpleNamespace

import moetune
from moetune.spec import Config, Shape
from moetune.targets import Target
from moetune.targets.tiles import HelperKernel, TileFeatures
from moetune.tuner.workers.processes import Zygote

SWEEPS = [
    Path(moetune.__file__).parent / "data" / "sweeps" / f"{name}.csv.gz"
    for name in ("h100-e128-h2048-f1024", "h100-e256-h7168-f256", "h200-e128-h2048-f1024")
]
SHAPE = Shape(4, 2, 16, 16, "fp16")
DEFAULT = Config({"up_size": 16, "down_size": 16})
BEST = Config({"up_size": 64, "down_size": 32})
RULES = SimpleNamespace(
    default_config=lambda *_: DEFAULT,
    search_space=lambda *_: {
        name: [Config({name: size}) for size in (16, 32, 64, 128, 256)] for name in BEST
    },
)


class FakeFeatures(TileFeatures):
    """Each field is a kernel of which the cost model knows nothing."""

    priors = "fake"

    def kernels(self, config, device, shape):
        return {name: HelperKernel(((name, size),)) for name, size in config.items()}


class FakeTarget(Target):
    """Takes the native target's place. Every config is legal, and `rules` give the rest."""

    name = "native"
    tile_features = FakeFeatures()
    default_config = search_space = revision = None

    def __init__(self, rules, revision):
        vars(self).update(vars(rules), revision=revision)

    def check_config(self, config, device, shape):
        pass


def true_us(config, tokens):
    doublings = sum(abs(config[n].bit_length() - BEST[n].bit_length()) for n in BEST)
    return (100.0 + 10 * tokens) * (1 + 0.1 * doublings)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


class SharedZygotes:
    """One zygote in Triton's interpreter for each binding, since importing torch takes seconds."""

    def __init__(self):
        self._started, self._workers = {}, []

    def lend(self, binding):
        """A zygote that outlives its `close`."""
        if binding not in self._started:
            self._started[binding] = Zygote(binding, "tests.tuner.host_card")
        zygote = self._started[binding]

        def fork(role, environment):
            self._workers.append((zygote, worker := zygote.fork(role, environment)))
            return worker

        shared = {name: getattr(zygote, name) for name in ("ready", "end", "log_tail")}
        return SimpleNamespace(**shared, fork=fork, close=self.end_workers)

    def end_workers(self):
        while self._workers:
            zygote, worker = self._workers.pop()
            if not worker.connection.closed:
                zygote.end(worker)

    def close(self):
        for zygote in self._started.values():
            zygote.close()
