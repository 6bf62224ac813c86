"""The plain frozen values that every layer shares.

T is the number of tokens before top-k expansion, E the experts on this rank, H their input width
and F their width on this rank.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, field, replace
from enum import StrEnum
from functools import lru_cache
from typing import Any, NamedTuple

from moetune.errors import IllegalConfigError, InputError

TARGETS = ("native", "vllm", "sglang")
GROUPED_MM = "grouped_mm"
OPS = ("experts", GROUPED_MM)  # those that are tuned
UNORDERED = "unordered"  # the variant of a layer whose sum over routes may take any order
# In lower case, as table files are read.
LAYOUTS = ("gnk", "gkn")  # how a GEMM's B is stored, the default first
DTYPES = ("bf16", "fp16", "fp8_block")
# A name without the suffix is gated: the up weights are [E, 2F, H], gate rows first.
ACTIVATIONS = (
    "silu", "gelu", "gelu_tanh", "relu2",
    "silu_no_mul", "gelu_no_mul", "gelu_tanh_no_mul", "relu2_no_mul",
)  # fmt: skip
DEFAULT_TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
FP8_BLOCK = 128
MAX_EXPERTS = 4096
MAX_WIDTH = 2**20
MAX_TOKENS = 2**24
MAX_NAME_LENGTH = 200

Value = int | bool | str


def check_size(name: str, value: object, limit: int) -> None:
    """Refuse anything but a whole number from 1 to `limit`."""
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= limit:
        raise InputError(f"{name} must be a whole number from 1 to {limit:,}, not {value!r}")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Refuse anything that is not one of `choices`."""
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_top_k(top_k: int | None, experts: int | None) -> None:
    """Refuse a top-k above the expert count, where both are known."""
    if top_k and experts and top_k > experts:
        raise InputError(f"top-k ({top_k}) is above the expert count ({experts})")


def check_op(op: str, target: str = "native") -> None:
    """Refuse an op that is not tuned, or that the target has no kernel for."""
    check_choice("op", op, OPS)
    if op == GROUPED_MM and target != "native":
        raise InputError(f"{op} exists only for the native target, not for {target}")


def is_gated(activation: str) -> bool:
    return not activation.endswith("_no_mul")


@lru_cache(maxsize=1024)
def device_id(name: str) -> str:
    """The spelling under which device names match: no case, spaces or underscores."""
    return re.sub(r"[\s_]+", "", name).casefold()


@dataclass(frozen=True, slots=True)
class Device:
    """A GPU model: its limits, and the peak rates from which floors are computed."""

    name: str
    arch: str  # "sm_90", "gfx942"
    sm_count: int
    smem_bytes: int  # the most that one block may use
    l2_bytes: int
    tflops: float | None = None  # dense 16-bit datasheet peak, if known
    bandwidth_gbs: float | None = None  # datasheet peak, if known

    @property
    def capability(self) -> int:
        """The CUDA compute capability times ten; 0 on other vendors' devices."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32


@dataclass(frozen=True, slots=True)
class Shape:
    """One rank's expert layer."""

    experts: int
    top_k: int
    hidden: int
    ffn: int
    dtype: str = "bf16"
    activation: str = "silu"

    def __post_init__(self) -> None:
        check_size("experts", self.experts, MAX_EXPERTS)
        check_size("top-k", self.top_k, MAX_EXPERTS)
        check_size("hidden", self.hidden, MAX_WIDTH)
        check_size("ffn", self.ffn, MAX_WIDTH)
        check_choice("dtype", self.dtype, DTYPES)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_top_k(self.top_k, self.experts)

    @property
    def op(self) -> str:
        return "experts"

    @property
    def variant(self) -> str:
        return ""

    @property
    def gated(self) -> bool:
        return is_gated(self.activation)

    @property
    def up_width(self) -> int:
        """Rows of one expert's up weights."""
        return self.ffn * (2 if self.gated else 1)

    @property
    def out_width(self) -> int:
        return self.hidden

    @property
    def expert_weights(self) -> int:
        """How many weights one expert has."""
        return self.hidden * (self.up_width + self.ffn)

    @property
    def weight_itemsize(self) -> int:
        return 1 if self.dtype == "fp8_block" else 2

    def as_flags(self) -> str:
        """The command-line flags that name this layer."""
        return " ".join(f"--{k.replace('_', '-')} {value}" for k, value in asdict(self).items())

    def describe(self) -> str:
        sizes = f"E={self.experts} top-{self.top_k} H={self.hidden} F={self.ffn}"
        return f"{sizes} {self.dtype} {self.activation}"


@dataclass(frozen=True, slots=True)
class UnorderedShape(Shape):
    """A layer whose caller does not need results to repeat bit for bit. It has rows of its own."""

    variant: str = field(default=UNORDERED, init=False)

    @classmethod
    def like(cls, shape: Shape) -> "UnorderedShape":
        return cls(*astuple(shape)[:6])

    def ordered(self) -> Shape:
        return Shape(*astuple(self)[:6])

    def as_flags(self) -> str:
        return f"{self.ordered().as_flags()} --{UNORDERED}"

    def describe(self) -> str:
        return f"{self.ordered().describe()} {UNORDERED}"


@dataclass(frozen=True, slots=True)
class GemmShape(Shape):
    """One `grouped_mm` in the layer's terms: E is G, H is K, F is N, and T counts all the rows.

    It is a top-1 layer's up GEMM, with no gather and no gate. It has no activation either, and
    holds the default there because every key has one.
    """

    op: str = field(default=GROUPED_MM, init=False)
    variant: str = LAYOUTS[0]

    def __post_init__(self) -> None:
        check_size("G (experts)", self.experts, MAX_EXPERTS)
        check_size("N (ffn)", self.ffn, MAX_WIDTH)
        check_size("K (hidden)", self.hidden, MAX_WIDTH)
        check_choice(f"the dtype of {GROUPED_MM}", self.dtype, DTYPES[:2])
        check_choice(f"the layout (variant) of {GROUPED_MM}", self.variant, LAYOUTS)
        if type(self.top_k) is not int or self.top_k != 1:
            raise InputError(f"the top-k of {GROUPED_MM} must be 1, not {self.top_k!r}")
        if self.activation != "silu":
            raise InputError(f"{GROUPED_MM} has no activation, so it takes no {self.activation}")

    @classmethod
    def of(
        cls, groups: int, n: int, k: int, dtype: str = "bf16", layout: str = LAYOUTS[0]
    ) -> "GemmShape":
        return cls(groups, 1, k, n, dtype, variant=layout.lower())

    @property
    def gated(self) -> bool:
        return False

    @property
    def out_width(self) -> int:
        return self.ffn

    @property
    def expert_weights(self) -> int:
        return self.hidden * self.ffn

    def as_flags(self) -> str:
        sizes = f"--experts {self.experts} --hidden {self.hidden} --ffn {self.ffn}"
        return f"--op {self.op} {sizes} --dtype {self.dtype} --layout {self.variant}"

    def describe(self) -> str:
        sizes = f"G={self.experts} N={self.ffn} K={self.hidden}"
        return f"{self.op} {sizes} {self.dtype} {self.variant}"


def shape_of(target: str, op: str, variant: str, *values: Any) -> Shape:
    """What a target's op runs on. `values` are `Shape`'s six. Raises if there is no such thing."""
    check_op(op, target)
    if op == GROUPED_MM:
        return replace(GemmShape(*values), variant=variant)
    if variant == UNORDERED and target != "native":
        raise InputError(f"only the native target has an {UNORDERED} layer, not {target}")
    return (UnorderedShape if variant == UNORDERED else Shape)(*values)


class Config(Mapping[str, Value]):
    """A flat, immutable, hashable set of launch parameters, in its target's own names."""

    __slots__ = ("_hash", "_values")

    def __init__(self, values: Mapping[str, Value]) -> None:
        if not isinstance(values, Mapping):
            raise IllegalConfigError(f"a config must be an object, not {type(values).__name__}")
        self._values = dict(values)
        for name, value in self._values.items():
            if not isinstance(name, str) or not isinstance(value, int | str):
                raise IllegalConfigError(f"config field {name!r} must be a whole number or text")
        self._hash = hash(frozenset(self._values.items()))

    def __getitem__(self, name: str) -> Value:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self._values == (other._values if isinstance(other, Config) else other)

    def __or__(self, changes: Mapping[str, Value]) -> "Config":
        return Config({**self._values, **changes})

    def __reduce__(self) -> tuple[Any, ...]:
        # String hashes differ between processes, so the cached one must not travel.
        return Config, (self._values,)

    def __repr__(self) -> str:
        return f"Config({self._values})"

    def to_json(self) -> str:
        """The canonical text: equal configs give equal strings."""
        return json.dumps(self._values, sort_keys=True, separators=(",", ":"))


class Key(NamedTuple):
    """What a best config is for: (device, E, T, H, F) and the qualifiers.

    An engine's table names neither H nor top-k, so its imported rows hold None there, may carry
    a dtype beyond `DTYPES`, and use `variant` for whatever else tells its files apart. For
    `grouped_mm`, see `GemmShape`; for the native layer's one variant, `UnorderedShape`.
    """

    device: str
    experts: int
    tokens: int
    hidden: int | None
    ffn: int
    top_k: int | None
    dtype: str = "bf16"
    activation: str = "silu"
    target: str = "native"
    op: str = "experts"
    routing: str = "uniform"
    variant: str = ""

    @classmethod
    def of(
        cls,
        device: str,
        shape: Shape,
        tokens: int,
        target: str = "native",
        routing: str = "uniform",
    ) -> "Key":
        return cls(
            device, shape.experts, tokens, shape.hidden, shape.ffn, shape.top_k, shape.dtype,
            shape.activation, target, shape.op, routing, shape.variant,
        )  # fmt: skip

    @property
    def identity(self) -> "Key":
        """Equal for keys that differ only in how the device is spelled."""
        return Key(device_id(self.device), *self[1:])

    @property
    def layer(self) -> "Key":
        """Equal for keys that differ only in that spelling and in their token count."""
        return self.identity._replace(tokens=0)

    @property
    def shape(self) -> Shape | None:
        """The layer or the GEMM, or None if the key does not name all of one."""
        if self.op == GROUPED_MM:
            with suppress(InputError):
                return self.checked_shape()
            return None
        if self.hidden is None or self.top_k is None or self.dtype not in DTYPES:
            return None
        kind = UnorderedShape if (self.target, self.variant) == ("native", UNORDERED) else Shape
        return kind(self.experts, self.top_k, self.hidden, self.ffn, self.dtype, self.activation)

    def checked_shape(self) -> Shape:
        """The shape of a key that can be tuned. For any other, the error says what is wrong."""
        values = self.experts, self.top_k, self.hidden, self.ffn, self.dtype, self.activation
        return shape_of(self.target, self.op, self.variant, *values)


@dataclass(frozen=True, slots=True)
class Toolchain:
    """The software under which something was measured. None means unknown."""

    triton: str | None = None
    torch: str | None = None
    driver: str | None = None
    kernel_revision: str | None = None

    def differences(self, other: "Toolchain") -> list[str]:
        """Why a result from this toolchain is stale under `other`; empty if it is not."""
        pairs = {
            "Triton": (self.triton, other.triton),
            "kernel revision": (self.kernel_revision, other.kernel_revision),
            "driver": (self.driver, other.driver),
        }
        return [f"{name} {a} is now {b}" for name, (a, b) in pairs.items() if a and b and a != b]


class Origin(StrEnum):
    MEASURED = "measured"
    IMPORTED = "imported"
    REPLAYED = "replayed"


@dataclass(frozen=True, slots=True)
class Entry:
    """A best config and the evidence for it. Times are None where nothing was measured."""

    key: Key
    config: Config
    origin: Origin
    latency_us: float | None = None
    incumbent: Config | None = None  # what it was timed against
    incumbent_us: float | None = None
    default_us: float | None = None
    floor_us: float | None = None
    noise_us: float | None = None
    toolchain: Toolchain = Toolchain()
    created_at: float = 0.0  # seconds since the epoch
    run_id: str | None = None
    # JSON values that an engine's format needs in order to write this row again.
    source: Mapping[str, Any] | None = field(default=None, hash=False)


class Status(StrEnum):
    OK = "ok"
    COMPILE_ERROR = "compile_error"
    OUT_OF_RESOURCES = "out_of_resources"
    WRONG_OUTPUT = "wrong_output"
    BELOW_FLOOR = "below_floor"
    OUT_OF_MEMORY = "out_of_memory"
    TIMEOUT = "timeout"
    CRASH = "crash"


@dataclass(frozen=True, slots=True)
class Run:
    """One invocation of the tuner, on one shape and one device model."""

    id: str  # unique across machines
    device: Device
    shape: Shape
    target: str
    routing: str
    origin: Origin
    toolchain: Toolchain
    started_at: float
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)  # seed, budget, ...
    finished_at: float | None = None

    def key(self, tokens: int) -> Key:
        return Key.of(self.device.name, self.shape, tokens, self.target, self.routing)


@dataclass(frozen=True, slots=True)
class Trial:
    """One whole config, tried at one token count. (run_id, number) identifies it."""

    run_id: str
    number: int
    tokens: int
    config: Config
    status: Status
    latency_us: float | None = None
    noise_us: float | None = None
    final: bool = False  # a finalist's interleaved re-timing, not a search step
    detail: str = ""
