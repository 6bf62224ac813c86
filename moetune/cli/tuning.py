"""What `tune` and `revalidate` share: their options, the progress bar and the final table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from moetune.cli.output import print_table, progress_console, say_wrapped, warn
from moetune.errors import MoetuneError
from moetune.spec import Origin, Status
from moetune.targets import load_target
from moetune.tuner.ending import Ending
from moetune.tuner.request import checked_gpus, parse_numbers

if TYPE_CHECKING:
    from moetune.tuner.report import OnProgress, Progress, TuneReport

Gpus = Annotated[
    str,
    typer.Option("--gpus", metavar="I,...|all", help="Which of the visible GPUs, counted from 0."),
]

EarlyStop = Annotated[
    bool | None,
    typer.Option(
        "--early-stop/--no-early-stop",
        help="Stop once no config is likely to win by more than the noise. "
        "Default: on, unless trials are capped or replayed.",
        show_default=False,
    ),
]

TargetOrPlace = Annotated[
    str | None,
    typer.Option(
        "--target",
        metavar="NAME",
        help="Whose kernel: native, vllm, sglang, another package's, or MODULE:ATTRIBUTE.",
    ),
]

_COLUMNS = ("T", "default us", "tuned us", "floor us", "speedup", "verdict", "trials", "config")
_ENDINGS = {
    Ending.BUDGET: "the budget ran out",
    Ending.TRIALS: "the cap on trials was reached",
    Ending.SETTLED: "no config was likely to win by more than the noise",
    Ending.EXHAUSTED: "no config was left to try",
}


def target_name(text: str | None) -> str | None:
    """Load what `--target` says, so that from now on its name finds it."""
    return None if text is None else load_target(text).name


def parse_gpus(text: str) -> tuple[int, ...] | None:
    return None if text.strip().lower() == "all" else checked_gpus(parse_numbers("--gpus", text))


@contextmanager
def progress_bar() -> Iterator["OnProgress"]:
    from rich import progress

    columns = progress.BarColumn(), progress.TimeElapsedColumn(), "{task.description}"
    with progress.Progress(
        *columns, console=progress_console(), refresh_per_second=4, redirect_stdout=False
    ) as bar:
        task = bar.add_task("starting", total=1.0)

        def show(now: "Progress") -> None:
            kernels = f", {now.kernels:,} kernels compiled" if now.kernels else ""
            bar.update(task, completed=now.done, description=f"{now.trials:,} trials{kernels}")

        yield show
        bar.update(task, completed=1.0)


def print_report(report: "TuneReport", warnings_only: bool) -> None:
    for text in report.warnings:
        warn(text)
    if warnings_only:
        return
    run, costs = report.run, report.costs
    how = (
        "replayed from a sweep, not measured here" if run.origin == Origin.REPLAYED else "measured"
    )
    what = f"{run.device.name}, {run.target}: {run.shape.describe()}"
    title = f"{what}, {run.routing} routing ({how})"
    rows = [
        (
            r.entry.key.tokens, r.entry.default_us, r.entry.latency_us, r.entry.floor_us,
            r.speedup and f"{r.speedup:.2f}x", r.verdict.value, r.trials, r.entry.config,
        )
        for r in report.results
    ]  # fmt: skip
    print_table(_COLUMNS, rows, title)
    statuses: Counter[Status] = sum((Counter(r.statuses) for r in report.results), Counter())
    counts = [f"{count:,} {status}" for status, count in statuses.most_common()]
    resumed = sum(result.resumed for result in report.results)
    say_wrapped(
        f"Trials: {', '.join(counts) or 'none'}" + (f" ({resumed:,} resumed)" if resumed else "")
    )
    if report.ending:
        say_wrapped(f"Search ended: {_why_ended(report)}")
    if run.origin == Origin.MEASURED:
        say_wrapped(
            f"Time: {costs.total_s:.1f} s (start-up {costs.startup_s:.1f}, search "
            f"{costs.search_s:.1f}, finals {costs.finals_s:.1f}); {costs.measuring_s:.1f} s in "
            f"trials; {costs.kernels_compiled} kernels compiled in {costs.compile_cpu_s:.0f} CPU "
            f"seconds; {costs.cache_misses} cache misses; {costs.restarts} worker restarts"
        )


def _why_ended(report: "TuneReport") -> str:
    """Each reason, with its token counts unless it holds for all."""
    reasons = []
    for ending, text in _ENDINGS.items():
        counts = [str(r.entry.key.tokens) for r in report.results if r.ending == ending]
        if len(counts) == len(report.results):
            return text
        if counts:
            reasons.append(f"{text} at T={','.join(counts)}")
    return "; ".join(reasons)


def require_complete(reports: Sequence["TuneReport"]) -> None:
    """Fail the command if some token count got no result. The others' are stored."""
    for report in reports:
        if report.missing:
            counts = ",".join(map(str, report.missing))
            raise MoetuneError(f"no result for T={counts}: {next(iter(report.missing.values()))}")
