"""What a tuning run is asked to do."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from moetune.errors import InputError
from moetune.spec import (
    GROUPED_MM,
    MAX_TOKENS,
    TARGETS,
    UNORDERED,
    Shape,
    check_choice,
    check_size,
)
from moetune.targets import get_target
from moetune.targets.engine.names import ENGINES

MAX_TOKEN_COUNTS = 256
MAX_TRIALS = 1_000_000
MAX_SEED = 2**32 - 1
MAX_BUDGET_S = 7 * 24 * 3600

# With neither a budget nor a trial cap. An engine takes some twenty seconds to import.
NATIVE_BUDGET_S, ENGINE_BUDGET_S, REPLAY_TRIALS = 55.0, 80.0, 64

_SECONDS = {"ms": 1e-3, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


@dataclass(frozen=True)
class TuneRequest:
    """One shape to tune on this machine's GPU, or one recorded sweep to replay."""

    shape: Shape | None = None  # a sweep names its own
    tokens: tuple[int, ...] | None = None  # default: DEFAULT_TOKENS, or the sweep's
    target: str | None = None  # default: native, or the sweep's
    budget_s: float | None = None  # wall clock, start-up included
    trials: int | None = None  # distinct configs per token count
    seed: int = 0
    routing: str = "uniform"
    gpus: tuple[int, ...] | None = (0,)  # positions among the visible GPUs; None for all
    replay: Path | None = None

    def __post_init__(self) -> None:
        if self.shape is None and self.replay is None:
            raise InputError(
                "name the layer with --experts, --top-k, --hidden and --ffn or with --model, "
                "or give --replay SWEEP"
            )
        if self.target is not None:
            check_choice("target", self.target, TARGETS)
        if self.shape is not None:
            get_target(self.target or "native").check_op(self.shape.op)
            if self.replay is not None and self.shape.op == GROUPED_MM:
                raise InputError(f"a sweep records an expert layer, so {GROUPED_MM} has no replay")
            if self.shape.variant == UNORDERED and (self.replay or self.target in ENGINES):
                raise InputError(f"--{UNORDERED} is for the native kernels, measured on a GPU")
        if self.tokens is not None:
            object.__setattr__(self, "tokens", _checked_tokens(self.tokens))
        if self.trials is not None:
            check_size("trials", self.trials, MAX_TRIALS)
        if self.budget_s is not None and not 0 < self.budget_s <= MAX_BUDGET_S:
            raise InputError(
                f"the budget must be above 0 and at most a week, not {self.budget_s} s"
            )
        if not 0 <= self.seed <= MAX_SEED:
            raise InputError(f"the seed must be from 0 to {MAX_SEED:,}, not {self.seed}")
        if self.gpus is not None:
            checked_gpus(self.gpus)

    def limits(self) -> tuple[float | None, int | None]:
        """The budget in seconds and the cap on trials, of which at least one is set."""
        if self.budget_s is not None or self.trials is not None:
            return self.budget_s, self.trials
        if self.replay is not None:
            return None, REPLAY_TRIALS
        return NATIVE_BUDGET_S if self.target in (None, "native") else ENGINE_BUDGET_S, None


def _checked_tokens(tokens: tuple[int, ...]) -> tuple[int, ...]:
    for count in tokens:
        check_size("a token count", count, MAX_TOKENS)
    check_size("the number of token counts", len(set(tokens)), MAX_TOKEN_COUNTS)
    return tuple(sorted(set(tokens)))


def checked_gpus(gpus: tuple[int, ...]) -> tuple[int, ...]:
    if not gpus or min(gpus) < 0 or len(set(gpus)) < len(gpus):
        raise InputError(f"the GPUs must be distinct indices from 0, not {list(gpus)}")
    return gpus


def parse_tokens(text: str) -> tuple[int, ...]:
    """Read token counts, such as `1,16,512`."""
    return _checked_tokens(parse_numbers("token counts", text))


def parse_duration_s(text: str) -> float:
    """Read `90`, `90s`, `1.5m`, `2min` or `1h`."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _SECONDS or not math.isfinite(float(match[1])):
        raise InputError(f"the budget must be a time such as 60s, 5m or 1h, not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]


def parse_numbers(name: str, text: str) -> tuple[int, ...]:
    """Read whole numbers separated by commas or spaces."""
    words = text.replace(",", " ").split()
    if not words or not all(re.fullmatch(r"-?[0-9]{1,18}", word) for word in words):
        raise InputError(f"{name} must be whole numbers separated by commas, not {text!r}")
    return tuple(map(int, words))


def parse_shape(text: str) -> Shape:
    """Read `E,TOP_K,H,F`, optionally followed by a dtype and an activation."""
    words = [word.strip().lower() for word in text.split(",")]
    sizes = parse_numbers("a shape's sizes", ",".join(words[:4]))
    if len(sizes) != 4 or len(words) > 6:
        raise InputError(f"a shape must be E,TOP_K,H,F[,DTYPE[,ACTIVATION]], not {text!r}")
    return Shape(sizes[0], sizes[1], sizes[2], sizes[3], *words[4:])
