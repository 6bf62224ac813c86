"""What a caller asks of the tuning table, and what it gets back."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from moetune.errors import InputError
from moetune.spec import (
    ACTIVATIONS,
    GROUPED_MM,
    MAX_EXPERTS,
    MAX_NAME_LENGTH,
    MAX_TOKENS,
    MAX_WIDTH,
    TARGETS,
    Config,
    Entry,
    Key,
    Shape,
    Toolchain,
    check_choice,
    check_size,
    check_top_k,
)

Match = Literal["exact", "nearest", "default"]
NO_BREAK_SPACE = "\u00a0"  # in names that were copied from a web page


def check_name(name: str, value: object) -> None:
    """Refuse text that cannot serve as a label: too long, or with control characters."""
    short = isinstance(value, str) and len(value) <= MAX_NAME_LENGTH
    if not (short and str(value).replace(NO_BREAK_SPACE, " ").isprintable()):
        raise InputError(
            f"{name} must be printable text of at most {MAX_NAME_LENGTH} characters, "
            f"not {value!r:.80}"
        )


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
            check_choice("target", self.target, TARGETS)
        for name in ("dtype", "op", "routing", "variant"):
            if (value := getattr(self, name)) is not None:
                check_name(name, value)
        if self.op == GROUPED_MM and self.variant:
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

    def to_dict(self) -> dict[str, Any]:
        """The document of `moetune lookup --json` and of `GET /v1/config`."""
        entry = self.entry
        # A neighbour's time is not a measurement of this token count.
        timed = entry if self.match == "exact" else None
        return {
            "match": self.match,
            "config": dict(self.config.items()),
            "stale": self.stale,
            "reason": self.reason,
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


@cache
def installed_toolchain(target: str) -> Toolchain:
    """What this installation would run `target` with, as far as is known without importing it."""
    from moetune.engines.installed import installed_version, kernel_revision
    from moetune.kernels.revision import native_revision

    triton = (installed_version("triton") or "").partition("+")[0] or None
    revision = native_revision() if target == "native" else kernel_revision(target)
    return Toolchain(triton, kernel_revision=revision)
