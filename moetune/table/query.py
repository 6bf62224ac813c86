"""What a caller asks of the tuning table, and what it gets back."""

from dataclasses import dataclass
from typing import Any, Literal

from moetune.errors import InputError
from moetune.spec import (
    ACTIVATIONS,
    MAX_EXPERTS,
    MAX_TOKENS,
    MAX_WIDTH,
    Config,
    Entry,
    Key,
    Shape,
    check_choice,
    check_name,
    check_size,
    check_top_k,
)
from moetune.table.verdicts import brief_config
from moetune.targets import get_target

Match = Literal["exact", "nearest", "default"]


@dataclass(frozen=True, slots=True)
class Query:
    """The five key values, and any of the qualifiers. None leaves a qualifier to the table."""

    device: str
    experts: int
    tokens: int
    hidden: int
    ffn: int
    top_k: int | None = None
    dtype: str | None = None
    activation: str | None = None
    target: str | None = None
    op: str | None = None
    routing: str | None = None
    variant: str | None = None

    def __post_init__(self) -> None:
        check_name("device", self.device)
        if not self.device.strip(" _"):
            raise InputError("the device name is empty")
        check_size("experts", self.experts, MAX_EXPERTS)
        check_size("tokens", self.tokens, MAX_TOKENS)
        check_size("hidden", self.hidden, MAX_WIDTH)
        check_size("ffn", self.ffn, MAX_WIDTH)
        if self.top_k is not None:
            check_size("top-k", self.top_k, MAX_EXPERTS)
            check_top_k(self.top_k, self.experts)
        if self.activation is not None:
            check_choice("activation", self.activation, ACTIVATIONS)
        if self.target is not None:
            get_target(self.target)
        if self.dtype is not None:
            check_name("dtype", self.dtype)
        if self.op is not None:
            check_name("op", self.op)
        if self.routing is not None:
            check_name("routing", self.routing)
        if self.variant is not None:
            check_name("variant", self.variant)
            object.__setattr__(self, "variant", self.variant.lower())

    @classmethod
    def of(
        cls,
        device: str,
        shape: Shape,
        tokens: int,
        target: str | None = "native",
        routing: str | None = None,
    ) -> "Query":
        return cls(
            device, shape.experts, tokens, shape.hidden, shape.ffn, shape.top_k, shape.dtype,
            shape.activation, target, shape.op, routing, shape.variant or None,
        )  # fmt: skip


@dataclass(frozen=True, slots=True)
class Answer:
    """A config, how it was chosen, and the evidence for it."""

    match: Match
    config: Config
    stale: bool
    reason: str
    entry: Entry | None  # the stored row; None for a default
    key: Key  # what was asked, with the qualifiers that the table filled in
    shipped: bool = False  # the row came with the package, so the store still lacks one

    def to_dict(self) -> dict[str, Any]:
        """The document of `moetune lookup --json` and of `GET /v1/config`."""
        entry = self.entry
        # A neighbour's time is not a measurement of this token count.
        timed = entry if self.match == "exact" else None
        config = brief_config(entry.key, self.config) if entry else self.config
        return {
            "match": self.match,
            "config": dict(config.items()),
            "stale": self.stale,
            "reason": self.reason,
            "shipped": self.shipped,
            **self.key._asdict(),
            "origin": entry and entry.origin.value,
            "latency_us": timed and timed.latency_us,
            "evidence": entry and _evidence(entry),
        }


def _evidence(entry: Entry) -> dict[str, Any]:
    tools = entry.toolchain
    return {
        "tokens": entry.key.tokens,
        "hidden": entry.key.hidden,
        "top_k": entry.key.top_k,
        "latency_us": entry.latency_us,
        "incumbent_us": entry.incumbent_us,
        "default_us": entry.default_us,
        "floor_us": entry.floor_us,
        "noise_us": entry.noise_us,
        "triton": tools.triton,
        "torch": tools.torch,
        "driver": tools.driver,
        "kernel_revision": tools.kernel_revision,
        "created_at": entry.created_at,
        "run_id": entry.run_id,
    }
