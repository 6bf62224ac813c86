"""What was measured, and under which software: best configs, runs and trials."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import Any, Self

from moetune.spec.config import Config
from moetune.spec.devices import Device
from moetune.spec.key import Key
from moetune.spec.shape import Shape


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


class OpenEnum(StrEnum):
    """Words to which a later release may add. Its words are carried, and equal no member."""

    @classmethod
    @lru_cache(maxsize=256)
    def named(cls, word: str) -> Self:
        """The member with this value, or a stand-in that holds the word."""
        try:
            return cls(word)
        except ValueError:
            stand_in = str.__new__(cls, word)
            stand_in._name_ = stand_in._value_ = word
            return stand_in

    @cached_property
    def is_known(self) -> bool:
        return type(self).__members__.get(self._name_) is self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _unpickle_member, (type(self), self._value_)


def _unpickle_member(kind: type[OpenEnum], word: str) -> OpenEnum:
    """At module level, since Ray cannot pickle the cached method."""
    return kind.named(word)


class Origin(OpenEnum):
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


class Status(OpenEnum):
    OK = "ok"
    COMPILE_ERROR = "compile_error"
    OUT_OF_RESOURCES = "out_of_resources"
    WRONG_OUTPUT = "wrong_output"
    BELOW_FLOOR = "below_floor"
    OUT_OF_MEMORY = "out_of_memory"
    TIMEOUT = "timeout"
    CRASH = "crash"


@dataclass(frozen=True, slots=True)
class UnknownShape(Shape):
    """The problem of a later release's run. It is stored and listed, and names nothing to run."""

    op: str = Key._field_defaults["op"]
    variant: str = ""

    def __post_init__(self) -> None:
        """Its words cannot be checked here."""

    @classmethod
    def of(cls, key: Key) -> Self:
        assert key.top_k is not None and key.hidden is not None
        sizes = key.experts, key.top_k, key.hidden, key.ffn
        return cls(*sizes, key.dtype, key.activation, key.op, key.variant)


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
