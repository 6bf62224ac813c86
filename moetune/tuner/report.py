"""What a tuning run tells its caller."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from moetune.spec import Entry, Run, Status, Trial
from moetune.tuner.costs import Costs
from moetune.tuner.ending import Ending, joint_ending
from moetune.tuner.finals import Verdict

_FAILURES_PER_STATUS = 8


class Progress(NamedTuple):
    done: float  # from 0 to 1
    trials: int
    kernels: int


OnProgress = Callable[[Progress], None]


@dataclass(frozen=True)
class TokenResult:
    """The winner at one token count."""

    entry: Entry
    verdict: Verdict
    statuses: Mapping[Status, int]  # of the distinct configs tried
    resumed: int  # how many of those an interrupted run had tried
    stored: bool  # False if the store kept something else
    ending: Ending | None = None  # of its search; None if it was only re-timed

    @property
    def trials(self) -> int:
        return sum(self.statuses.values())

    @property
    def speedup(self) -> float | None:
        """Over the default."""
        default_us, latency_us = self.entry.default_us, self.entry.latency_us
        return default_us / latency_us if default_us and latency_us else None

    def to_dict(self) -> dict[str, Any]:
        entry = self.entry
        return {
            "tokens": entry.key.tokens,
            "config": dict(entry.config),
            "latency_us": entry.latency_us,
            "trials": self.trials,
            "default_us": entry.default_us,
            "incumbent_us": entry.incumbent_us,
            "floor_us": entry.floor_us,
            "noise_us": entry.noise_us,
            "speedup": self.speedup,
            "verdict": self.verdict.value,
            "origin": entry.origin.value,
            "statuses": {status.value: count for status, count in self.statuses.items()},
            "resumed": self.resumed,
            "stored": self.stored,
            "ended": self.ending and self.ending.value,
        }


@dataclass(frozen=True)
class TuneReport:
    run: Run
    results: Sequence[TokenResult]  # by token count
    missing: Mapping[int, str]  # token counts with no result, and why
    failures: Sequence[Trial]
    warnings: Sequence[str]
    costs: Costs

    @property
    def entries(self) -> list[Entry]:
        return [result.entry for result in self.results]

    @property
    def ending(self) -> Ending | None:
        return joint_ending(result.ending for result in self.results)

    def _failure_examples(self) -> list[Trial]:
        examples: dict[Status, dict[str, Trial]] = {}
        for trial in self.failures:
            found = examples.setdefault(trial.status, {})
            if len(found) < _FAILURES_PER_STATUS:
                found.setdefault(trial.detail, trial)
        return [trial for found in examples.values() for trial in found.values()]

    def to_dict(self) -> dict[str, Any]:
        run = self.run
        return {
            "run_id": run.id,
            "origin": run.origin.value,
            "device": run.device.name,
            "target": run.target,
            "shape": asdict(run.shape),
            "routing": run.routing,
            "sampler": run.settings.get("sampler"),
            "ended": self.ending and self.ending.value,
            "toolchain": asdict(run.toolchain),
            "results": [result.to_dict() for result in self.results],
            "missing": [{"tokens": t, "reason": reason} for t, reason in self.missing.items()],
            "failures": [
                {
                    "tokens": t.tokens,
                    "config": dict(t.config),
                    "status": t.status.value,
                    "detail": t.detail,
                }
                for t in self._failure_examples()
            ],
            "warnings": list(self.warnings),
            "timing": {name: round(value, 3) for name, value in asdict(self.costs).items()},
        }
