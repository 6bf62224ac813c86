"""What a tuning run is asked to do."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from moetune.errors import InputError
from moetune.models.partial_shape import PartialShape
from moetune.spec import MAX_TOKENS, Shape, check_choice, check_size
from moetune.targets import NATIVE, Target, get_target
from moetune.weights import dtype_name

SAMPLERS = ("model", "tpe", "random", "grid")
MAX_TOKEN_COUNTS = 256
MAX_TRIALS = 1_000_000
MAX_SEED = 2**32 - 1
MAX_BUDGET_S = 7 * 24 * 3600

REPLAY_TRIALS = 64  # with neither a budget nor a trial cap

_SECONDS = {"ms": 1e-3, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


@dataclass(frozen=True)
class TuneRequest:
    """One shape to tune on this machine's GPU, or one recorded sweep to replay."""

    shape: Shape | None = None  # a sweep names its own
    tokens: tuple[int, ...] | None = None  # default: the op's, or the sweep's
    target: str | None = None  # a name, as `load_target` gives it; default: native, or the sweep's
    budget_s: float | None = None  # wall clock, start-up included
    trials: int | None = None  # distinct configs per token count
    seed: int = 0
    routing: str = "uniform"
    gpus: tuple[int, ...] | None = (0,)  # positions among the visible GPUs; None for all
    replay: Path | None = None
    sampler: str | None = None  # default: model if the target has tile features, else tpe
    early_stop: bool | None = None  # default: unless `trials` is given or a sweep is replayed

    def __post_init__(self) -> None:
        if self.shape is None and self.replay is None:
            raise InputError(
                "name the layer with --experts, --top-k, --hidden and --ffn or with --model, "
                "or give --replay SWEEP"
            )
        target = get_target(NATIVE if self.target is None else self.target)
        choose_sampler(self.sampler, target)
        if self.shape is not None:
            target.check_op(self.shape.op, self.shape.variant)
            if self.replay is not None and not fits_a_sweep(self.shape):
                raise InputError(
                    f"a sweep records the ordinary layer, so {self.shape.describe()} has no replay"
                )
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
        """The budget in seconds and the cap on trials, of which only a grid may have neither."""
        if self.budget_s is not None or self.trials is not None or self.sampler == "grid":
            return self.budget_s, self.trials
        if self.replay is not None:
            return None, REPLAY_TRIALS
        return get_target(self.target or NATIVE).budget_s, None

    def stops_early(self) -> bool:
        """By default only to save time: a count of trials is meant, and a replay's are free."""
        if self.early_stop is None:
            return self.trials is None and self.replay is None
        return self.early_stop


def choose_sampler(asked: str | None, target: Target) -> str:
    """The sampler that was asked for, if it can search this target, or else the default."""
    if asked is None:
        return "model" if target.tile_features else "tpe"
    check_choice("the sampler", asked, SAMPLERS)
    if asked == "model" and not target.tile_features:
        raise InputError(
            f"the model sampler needs tile features, and the {target.name} target has none; "
            "use tpe, random or grid"
        )
    return asked


def fits_a_sweep(shape: Shape) -> bool:
    """A sweep has no column for an op or a variant, which only Shape's subclasses set."""
    return type(shape) is Shape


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


def parse_shape(text: str, ep_size: int = 1) -> Shape:
    """Read `E,TOP_K,H,F`, optionally followed by a dtype and an activation."""
    words = [word.strip().lower() for word in text.split(",")]
    sizes = parse_numbers("a shape's sizes", ",".join(words[:4]))
    if len(sizes) != 4 or len(words) > 6:
        raise InputError(f"a shape must be E,TOP_K,H,F[,DTYPE[,ACTIVATION]], not {text!r}")
    experts, top_k, hidden, ffn = sizes
    dtype = dtype_name(words[4]) if len(words) > 4 else None
    activation = words[5] if len(words) > 5 else None
    layer = PartialShape(experts, top_k, hidden, ffn, dtype, activation, ep_size=ep_size)
    return layer.as_keyed().complete()
