"""`moetune tune`: find, verify and store the best config of each token count."""

import atexit
import gc
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moetune.cli.ops import GEMM_SYNTAX, Cases, checked_variant, gemm_cases
from moetune.cli.options import Db, Json, Op, Unordered
from moetune.cli.output import note, print_json, say, warn
from moetune.cli.save_dir import check_save_dir, save_tables
from moetune.cli.script_flags import TOKEN_FLAGS
from moetune.cli.shape import ShapeFlags, with_shape
from moetune.cli.shape_flags import show_notes
from moetune.cli.tuning import (
    EarlyStop,
    Gpus,
    TargetOrPlace,
    parse_gpus,
    print_report,
    progress_bar,
    require_complete,
    target_name,
)
from moetune.errors import InputError, MoetuneError
from moetune.models.from_warning import leads_away
from moetune.ops import OPS
from moetune.spec import (
    EXPERTS_BACKWARD,
    GROUPED_MM,
    BackwardShape,
    Shape,
    check_choice,
    settings,
)
from moetune.targets import NATIVE, get_target
from moetune.targets.table_files import MissingTable
from moetune.tuner.request import SAMPLERS, TuneRequest, parse_duration_s, parse_shape, parse_tokens

if TYPE_CHECKING:
    from moetune.db.store import Store
    from moetune.tuner.report import TuneReport

_MAX_PYTHON_START_S = 0.5


def register(app: typer.Typer) -> None:
    app.command()(tune)


def _option(*names: str, metavar: str, text: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


@with_shape
def tune(
    shape: ShapeFlags,
    tokens: Annotated[
        list[str] | None,
        _option(*TOKEN_FLAGS, metavar="T,...", text="Token counts. Default: 18, from 1 to 4096."),
    ] = None,
    target_text: TargetOrPlace = None,
    op: Op = None,
    layout: Annotated[
        str | None, _option(metavar="GNK|GKN", text="How grouped_mm's B is stored. Default: both.")
    ] = None,
    unordered: Unordered = False,
    budget: Annotated[
        str | None,
        _option(metavar="TIME", text="Time limit for each shape. Default: 55s; 80s for an engine."),
    ] = None,
    trials: Annotated[
        int | None, _option(metavar="N", text="The most configs to try at each token count.")
    ] = None,
    early_stop: EarlyStop = None,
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
        _option(
            metavar="SWEEP",
            text="Measure from a recorded sweep, with no GPU: a file, or the name of a shipped one"
            " such as h200-e128-h2048-f1024. Repeatable.",
        ),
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
    # The flags of the engines' scripts that moetune has no use for.
    from_script: Annotated[bool, typer.Option("--tune", hidden=True)] = False,
    use_deep_gemm: Annotated[bool, typer.Option("--use-deep-gemm", hidden=True)] = False,
    search_space_file: Annotated[str | None, typer.Option(hidden=True)] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Tune a layer or a GEMM on this machine's GPU, on a Ray cluster, or from a recorded sweep."""
    # The interpreter's start counts too, but not the past of a program that calls this command.
    started_at = time.monotonic() - min(time.process_time(), _MAX_PYTHON_START_S)
    target = target_name(target_text)
    if from_script:
        _note_script_defaults(shape, target)
    if use_deep_gemm:
        warn("--use-deep-gemm is ignored: DeepGEMM reads no table, so Triton's kernel is tuned")
    if search_space_file is not None:
        warn("--search-space-file is ignored: moetune searches the target's whole space")
    counts = parse_tokens(",".join(tokens)) if tokens else None
    if op is not None:
        check_choice("op", op, OPS)
    variant = checked_variant(op, layout, target, unordered)
    if unordered and replay:
        raise InputError("a sweep records the ordered layer, so --unordered has no replay")
    if save_dir is not None and op in (GROUPED_MM, EXPERTS_BACKWARD):
        raise InputError(f"--save-dir writes an engine's table, and no engine has {op}")
    if op == GROUPED_MM:
        cases = gemm_cases(shape, more_shapes or (), variant, counts)
    else:
        cases = _layer_cases(shape, more_shapes or (), target, counts, bool(replay))
        if unordered:
            cases = {one.in_variant(one.ep_size, True): own for one, own in cases.items()}
        if op == EXPERTS_BACKWARD:
            if replay:
                raise InputError(f"a sweep records the forward pass, so {op} has no replay")
            cases = {BackwardShape.like(one): own for one, own in cases.items()}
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
        early_stop=early_stop,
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
            else:  # an export says so itself
                _warn_of_unread_tables(reports)
            if push is not None:
                document["pushed"] = [_push(push, store, report, as_json) for report in reports]
            _warn_of_other_gpus(shape.missing_table(target), reports)
            require_complete(reports)
        except MoetuneError as error:
            document["error"] = str(error)
            raise
        finally:
            if as_json:
                print_json(document)


def _note_script_defaults(flags: ShapeFlags, target: str | None) -> None:
    if flags.model and flags.tp is None and flags.warning_text is None:
        note("note: --tp is 1, while the engines' scripts take it to be 2")
    if target is None:
        note("note: this tunes moetune's own kernels; for an engine's table add --target")


def _warn_of_unread_tables(reports: Sequence["TuneReport"]) -> None:
    reasons = (
        files.why_unread(report.run.device, report.run.shape)
        for report in reports
        if (files := get_target(report.run.target).table_files)
    )
    for reason in dict.fromkeys(filter(None, reasons)):
        warn(reason)


def _warn_of_other_gpus(table: MissingTable | None, reports: Sequence["TuneReport"]) -> None:
    if table is None or (files := get_target(table.target).table_files) is None:
        return
    for name in dict.fromkeys(report.run.device.name for report in reports):
        if not files.same_device(name, table.device):
            warn(f"this was tuned on {name}, so the server that wants {table.file} will not use it")


def _layer_cases(
    flags: ShapeFlags,
    texts: Sequence[str],
    target: str | None,
    tokens: tuple[int, ...] | None,
    replayed: bool,
) -> Cases:
    target = target or NATIVE
    # Alone beside --shape, the flags for expert parallelism name no layer of their own.
    split = ShapeFlags(tp=flags.tp, dp=flags.dp, ep=flags.ep, expert_parallel=flags.expert_parallel)
    layers = flags.whole_layers(target)
    shapes = []
    if flags.given and not (texts and flags == split):
        show_notes(*layers)
        shapes = [layer.complete() for layer in layers]
        _check_file(flags.missing_table(target), target, shapes[0])
    ep_size = get_target(target).sharding.split(flags.deployment).ep
    shapes += [parse_shape(text, ep_size) for text in texts]
    if replayed and len(shapes) > 1:
        raise InputError("a sweep names its own layer, so --replay takes no further --shape")
    if not replayed:  # before anybody is told to install an engine that cannot run the layer
        for shape in shapes:
            get_target(target).check_shape(shape)
    return dict.fromkeys(shapes, tokens)


def _check_file(table: MissingTable | None, target: str, shape: Shape) -> None:
    """H decides into which blocks an engine splits the scales, and those are in the name."""
    files = get_target(target).table_files
    if table is None or files is None:
        return
    found = files.read_warning(files.file_name(table.device, shape))
    if found and found.imported_as != table.imported_as:
        raise leads_away(f"H={shape.hidden}, which gives {found.file},", table)


def _tune_here(
    requests: Sequence[TuneRequest], db: str | None, started_at: float, stack: ExitStack
) -> tuple["Store", list["TuneReport"]]:
    from moetune.tuner.tune import open_backends

    backends = stack.enter_context(open_backends(requests))
    # These imports take seconds, in which the workers import torch.
    import alembic.command  # noqa: F401  # a new database needs it

    from moetune.db.store import Store
    from moetune.tuner.session import run_session

    atexit.register(gc.freeze)  # or Python's exit would spend its time collecting their objects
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
    runs = [report.run for report in reports]
    exported = save_tables(folder, runs, store.table().for_triton(runs[0].toolchain.triton).entries)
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
