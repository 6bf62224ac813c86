"""`moetune tune`: find, verify and store the best config of each token count."""

import re
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from moetune.cli.ops import GEMM_SYNTAX, Cases, checked_variant, gemm_cases
from moetune.cli.options import Db, Json, Op, Unordered
from moetune.cli.output import print_json, say, warn
from moetune.cli.save_dir import check_save_dir, save_tables
from moetune.cli.shape import ShapeFlags, with_shape
from moetune.cli.tuning import (
    Gpus,
    TargetOrPlace,
    parse_gpus,
    print_report,
    progress_bar,
    require_complete,
    target_name,
)
from moetune.errors import InputError, MoetuneError
from moetune.ops import OPS
from moetune.spec import GROUPED_MM, UnorderedShape, check_choice, settings
from moetune.targets import NATIVE
from moetune.tuner.request import SAMPLERS, TuneRequest, parse_duration_s, parse_shape, parse_tokens

if TYPE_CHECKING:
    from moetune.db.store import Store
    from moetune.tuner.report import TuneReport

_TOKEN_FLAGS = ("--tokens", "--batch-size", "--batch-sizes")
_MAX_PYTHON_START_S = 0.5


def register(app: typer.Typer) -> None:
    app.command(cls=_SpacedTokensCommand)(tune)


class _SpacedTokensCommand(TyperCommand):
    """Reads `--batch-size 1 2 4`, as the engines' scripts do."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        for word in args:
            if len(joined) > 1 and joined[-2] in _TOKEN_FLAGS and re.fullmatch(r"[0-9,]+", word):
                joined[-1] += f",{word}"
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


def _option(*names: str, metavar: str, text: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


@with_shape
def tune(
    shape: ShapeFlags,
    tokens: Annotated[
        list[str] | None,
        _option(*_TOKEN_FLAGS, metavar="T,...", text="Token counts. Default: 18, from 1 to 4096."),
    ] = None,
    target_text: TargetOrPlace = None,
    op: Op = None,
    layout: Annotated[
        str | None, _option(metavar="GNK|GKN", text="How grouped_mm's B is stored. Default: both.")
    ] = None,
    unordered: Unordered = False,
    budget: Annotated[
        str | None,
        _option(metavar="TIME", text="Wall clock for each shape. Default: 55s; 80s for an engine."),
    ] = None,
    trials: Annotated[
        int | None, _option(metavar="N", text="The most configs to try at each token count.")
    ] = None,
    sampler: Annotated[
        str | None,
        _option(
            metavar="|".join(SAMPLERS),
            text="Default: model if the target has tile features, else tpe. grid is exhaustive.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the search, the data and the routing.")] = 0,
    routing: Annotated[
        str, _option(metavar="PROFILE", text="uniform, zipf[:EXPONENT] or a file of expert ids.")
    ] = "uniform",
    gpus: Gpus = "0",
    replay: Annotated[
        list[Path] | None,
        _option(metavar="SWEEP", text="Measure from a recorded sweep, with no GPU. Repeatable."),
    ] = None,
    more_shapes: Annotated[
        list[str] | None,
        _option(
            "--shape",
            metavar="E,TOP_K,H,F[,DTYPE[,ACT]]",
            text=f"Another layer; with --op grouped_mm, a GEMM as {GEMM_SYNTAX}. Repeatable.",
        ),
    ] = None,
    ray: Annotated[
        str | None, _option(metavar="ADDRESS", text="Spread the shapes over this Ray cluster.")
    ] = None,
    accelerators: Annotated[
        list[str] | None,
        _option("--accelerator", metavar="TYPE", text="With --ray, a GPU type. Default: each one."),
    ] = None,
    push: Annotated[
        str | None, _option(metavar="URL", text="Upload the run to this service (MOETUNE_TOKEN).")
    ] = None,
    save_dir: Annotated[
        Path | None, _option(metavar="FOLDER", text="Also write the engine's table here.")
    ] = None,
    _tune: Annotated[bool, typer.Option("--tune", hidden=True)] = False,  # the scripts' own flag
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Tune a layer or a GEMM on this machine's GPU, on a Ray cluster, or from a recorded sweep."""
    # The interpreter's start counts too, but not the past of a program that calls this command.
    started_at = time.monotonic() - min(time.process_time(), _MAX_PYTHON_START_S)
    target = target_name(target_text)
    counts = parse_tokens(",".join(tokens)) if tokens else None
    if op is not None:
        check_choice("op", op, OPS)
    variant = checked_variant(op, layout, target, unordered)
    if unordered and replay:
        raise InputError("a sweep records the ordered layer, so --unordered has no replay")
    if op == GROUPED_MM:
        if save_dir is not None:
            raise InputError(f"--save-dir writes an engine's table, and no engine has {op}")
        cases = gemm_cases(shape, more_shapes or (), variant, counts)
    else:
        cases = _layer_cases(shape, more_shapes or (), target, counts, bool(replay))
        if unordered:
            cases = {UnorderedShape.like(one): own for one, own in cases.items()}
    if accelerators and ray is None:
        raise InputError("--accelerator chooses among a cluster's GPUs, so it needs --ray")
    first = TuneRequest(
        shape=next(iter(cases), None),
        tokens=counts,
        target=target,
        budget_s=None if budget is None else parse_duration_s(budget),
        trials=trials,
        seed=seed,
        routing=routing,
        gpus=parse_gpus(gpus),
        replay=replay[0] if replay else None,
        sampler=sampler,
    )
    requests = [replace(first, replay=path) for path in dict.fromkeys(replay or ())]
    requests = requests or [replace(first, shape=one, tokens=own) for one, own in cases.items()]
    if save_dir is not None:
        _check_save_dir(save_dir, requests)
    if push is not None:
        _check_push(push)
    with ExitStack() as stack:
        if ray is None:
            store, reports = _tune_here(requests, db, started_at, stack)
        else:
            store, reports = _tune_on_ray(requests, db, ray, accelerators or (), target_text, stack)
        document = _document(reports)
        try:
            for report in reports:
                print_report(report, as_json)
            if save_dir is not None:
                document["exported"] = _export(store, reports, save_dir, as_json)
            if push is not None:
                document["pushed"] = [_push(push, store, report, as_json) for report in reports]
        finally:
            if as_json:
                print_json(document)
    require_complete(reports)


def _layer_cases(
    flags: ShapeFlags,
    texts: Sequence[str],
    target: str | None,
    tokens: tuple[int, ...] | None,
    replayed: bool,
) -> Cases:
    shapes = [flags.settled(target or NATIVE).complete()] if flags.given else []
    shapes += map(parse_shape, texts)
    if replayed and len(shapes) > 1:
        raise InputError("a sweep names its own layer, so --replay takes no further --shape")
    return dict.fromkeys(shapes, tokens)


def _tune_here(
    requests: Sequence[TuneRequest], db: str | None, started_at: float, stack: ExitStack
) -> tuple["Store", list["TuneReport"]]:
    from moetune.tuner.tune import open_backends

    backends = stack.enter_context(open_backends(requests))
    # These imports take seconds, in which the workers import torch.
    from moetune.db.store import Store
    from moetune.tuner.session import run_session

    backends[0].start()  # without a GPU, not even an empty database is left behind
    store, reports = stack.enter_context(Store(db)), []
    for request, backend in zip(requests, backends, strict=True):
        with progress_bar() as progress:
            reports.append(run_session(backend, request, store, started_at, progress))
        if backend is not backends[-1]:
            backend.close()
        started_at = time.monotonic()
    return store, reports


def _tune_on_ray(
    requests: Sequence[TuneRequest],
    db: str | None,
    address: str,
    accelerators: Sequence[str],
    target_text: str | None,
    stack: ExitStack,
) -> tuple["Store", list["TuneReport"]]:
    from moetune.db.store import Store
    from moetune.tuner.cluster import join_cluster, place, run_tasks

    with join_cluster(address) as resources:
        tasks = place(requests, accelerators, resources, target_text)
        store = stack.enter_context(Store(db))
        with progress_bar() as progress:
            return store, run_tasks(tasks, store, progress)


def _document(reports: Sequence["TuneReport"]) -> dict[str, Any]:
    runs = [report.to_dict() for report in reports]
    if len(runs) == 1:
        return runs[0]
    labels = ("run_id", "device", "target", "shape")
    results = [{name: run[name] for name in labels} | r for run in runs for r in run["results"]]
    return {"results": results, "runs": runs}


def _check_save_dir(folder: Path, requests: Sequence[TuneRequest]) -> None:
    from moetune.formats.sweep import read_sweep

    targets = (read_sweep(r.replay).target if r.replay else r.target or NATIVE for r in requests)
    check_save_dir(folder, targets)


def _export(store: "Store", reports: Sequence["TuneReport"], folder: Path, quiet: bool) -> object:
    exported = save_tables(folder, [report.run for report in reports], store.table().entries)
    for line in () if quiet else exported.lines():
        say(line)
    return exported.to_dict()


def _check_push(url: str) -> None:
    from moetune.fleet.push import check_push

    try:
        check_push(url, settings.token())
    except InputError:
        raise
    except MoetuneError as error:
        warn(f"{error}; tuning goes ahead, and the push is tried at the end")


def _push(url: str, store: "Store", report: "TuneReport", quiet: bool) -> dict[str, int]:
    from moetune.fleet.push import push_run

    counts = push_run(url, settings.token(), store, report.run.id)
    if not quiet:
        say("Pushed: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return counts
