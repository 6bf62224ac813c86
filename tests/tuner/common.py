"""The fake GPU's layer: its configs, and how long each truly takes."""

from types import SimpleNamespace

from moetune.spec import Config, Shape

SHAPE = Shape(4, 2, 16, 16, "fp16")
DEFAULT = Config({"up_block_n": 16, "down_block_n": 16})
BEST = Config({"up_block_n": 64, "down_block_n": 32})
RULES = SimpleNamespace(
    default_config=lambda *_: DEFAULT,
    check_config=lambda *_: None,
    search_space=lambda *_: {
        name: [Config({name: size}) for size in (16, 32, 64, 128, 256)] for name in BEST
    },
)


def true_us(config, tokens):
    doublings = sum(abs(config[n].bit_length() - BEST[n].bit_length()) for n in BEST)
    return (100.0 + 10 * tokens) * (1 + 0.1 * doublings)
