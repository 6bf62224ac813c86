"""The shipped sweeps, and the fake GPU's layer: its configs and how long each truly takes."""

import mmap
from pathlib import Path
from types import SimpleNamespace

import moetune
from moetune.spec import Config, Shape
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
    check_shape=lambda *_: None,
    why_illegal=lambda *_: None,
    complete=lambda _, config: config,
    search_space=lambda *_: {
        name: [Config({name: size}) for size in (16, 32, 64, 128, 256)] for name in BEST
    },
)


def true_us(config, tokens):
    doublings = sum(abs(config[n].bit_length() - BEST[n].bit_length()) for n in BEST)
    return (100.0 + 10 * tokens) * (1 + 0.1 * doublings)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def interpreted(target="moetune.targets.native.binding"):
    return Zygote(target, "tests.tuner.host_card")
