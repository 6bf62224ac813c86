"""`moetune bench`: the native kernels beside their peers and the floor."""

import io
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib import util
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moetune.bench import cases
from moetune.cli.options import Db, Json, Unordered
from moetune.cli.output import note, print_json, print_table, say
from moetune.cli.shape import ShapeFlags, with_shape
from moetune.errors import InputError, MoetuneError
from moetune.files.text import parse_json, write_atomic
from moetune.spec import MAX_EXPERTS, MAX_TOKENS, Shape, check_choice, check_size, settings
from moetune.targets import NATIVE
from moetune.tuner.request import parse_numbers, parse_shape
from moetune.weights import MXFP4, dtype_name

if TYPE_CHECKING:
    from moetune.bench.report import Report, Row
    from moetune.bench.serve import ServeReport

Tokens = Annotated[str | None, typer.Option(metavar="T,...", help="Token counts.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="E,TOP_K,H,F[,DTYPE[,ACT]]", help="Another layer. Repeatable."),
]
Peers = Annotated[
    str | None, typer.Option(metavar="NAME,...", help="The peers to run, or none. Default: all.")
]
Out = Annotated[Path, typer.Option(metavar="FOLDER", help="Where the table, JSON and plot go.")]
Table = tuple[list[str], list[list[object]]]
_OUT = Path("out/bench")


def register(app: typer.Typer) -> None:
    from moetune.cli.bench_train import train  # it uses this module's options

    bench = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
    for command in (layer, breakdown, permute, block_m, grouped_mm, serve, train):
        bench.command(command.__name__.replace("_", "-"))(command)
    app.add_typer(bench, name="bench", help="Time the native kernels beside their peers.")


@with_shape
def layer(
    shape: ShapeFlags,
    shapes: Shapes = None,
    tokens: Tokens = None,
    routing: Annotated[
        list[str] | None,
        typer.Option(metavar="PROFILE", help="uniform, zipf[:EXPONENT] or a file. Repeatable."),
    ] = None,
    unordered: Unordered = False,
    gpt_oss: Annotated[
        bool,
        typer.Option(
            "--gpt-oss",
            help="Give MXFP4 layers gpt-oss's biases and gate, and time their top-k too. "
            "Default layer: gpt-oss-120b's.",
        ),
    ] = False,
    batch_invariant: Annotated[
        bool,
        typer.Option(
            "--batch-invariant",
            help="Time the batch-invariant layer, beside the usual one and vllm-invariant.",
        ),
    ] = False,
    peers: Peers = None,
    db: Db = None,
    out: Out = _OUT,
    as_json: Json = False,
) -> None:
    """The expert layer, routing given.

    Peers: flashinfer, tileops, vllm, vllm-serving, vllm-tuned, torch; for quantised layers also
    vllm-cutlass, vllm-triton, humming, triton-kernels. With --ep, a --shape is one rank's share of
    the layer.
    """
    from moetune.tuner.routing import parse_routing

    if batch_invariant and (unordered or gpt_oss):
        raise InputError("--batch-invariant goes with neither --unordered nor --gpt-oss")
    chosen, counts = _layers(shape, shapes, tokens)
    if gpt_oss:
        if chosen is cases.REFERENCE_LAYERS:
            chosen, counts = [cases.GPT_OSS_120B], counts if tokens else cases.OTHER_TOKENS
        _check_gpt_oss(chosen)
    layers = [(one, parse_routing(text, one)) for one in chosen for text in routing or ["uniform"]]
    with _measuring("layer", out) as report:
        from moetune.bench.layer import run

        source = db or settings.source()
        run(report, layers, counts, source, _names(peers), unordered, gpt_oss, batch_invariant)
    _publish(report, out, as_json)


@with_shape
def breakdown(
    shape: ShapeFlags,
    shapes: Shapes = None,
    tokens: Tokens = None,
    peers: Peers = None,
    db: Db = None,
    out: Out = _OUT,
    as_json: Json = False,
) -> None:
    """Each stage of the staged and of the fused layer, top-k included. Peer: vllm."""
    chosen, counts = _layers(shape, shapes, tokens)
    if any(one.ep_size > 1 for one in chosen):
        raise InputError("breakdown routes to all experts, so it takes no --ep")
    with _measuring("breakdown", out) as report:
        from moetune.bench.breakdown import run, stage_table

        run(report, chosen, counts, db or settings.source(), _names(peers))
    _publish(report, out, as_json, stage_table(report))


def permute(peers: Peers = None, out: Out = _OUT, as_json: Json = False) -> None:
    """Grouping tokens by expert, on 16 cases. Peers: vllm, torch."""
    with _measuring("permute", out) as report:
        from moetune.bench.permute import run

        run(report, cases.PERMUTES, _names(peers), cases.DTYPE)
    _publish(report, out, as_json)


def block_m(db: Db = None, out: Out = _OUT, as_json: Json = False) -> None:
    """The grouped GEMM with its groups padded to four tile heights, and with no padding."""
    with _measuring("block-m", out) as report:
        from moetune.bench.block_m import padding_table, run

        run(report, cases.PADDED_GEMMS, db or settings.source())
    _publish(report, out, as_json, padding_table(report))


def grouped_mm(
    layout: Annotated[
        str | None, typer.Option(metavar="GNK|GKN", help="How B is stored. Default: both.")
    ] = None,
    peers: Peers = None,
    out: Out = _OUT,
    as_json: Json = False,
    db: Db = None,
) -> None:
    """The bare grouped GEMM, on seven shapes. Peers: torch, deepgemm, inductor (minutes)."""
    if layout is not None:
        check_choice("layout", layout.upper(), cases.LAYOUTS)
    layouts = [layout.upper()] if layout else cases.LAYOUTS
    source = db or settings.source()
    with _measuring("grouped-mm", out) as report:
        from moetune.bench.grouped_mm import run

        run(report, cases.GROUPED_GEMMS, layouts, _names(peers), cases.DTYPE, source)
    _publish(report, out, as_json)


def serve(
    model: Annotated[
        str | None,
        typer.Option(
            help="A config.json, its folder, a hub id, gpt-oss-20b or gpt-oss-120b. "
            "Default: Qwen3-30B-A3B's sizes."
        ),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="The experts' format, like fp8_block. Default: the model's.")
    ] = None,
    layers: Annotated[int | None, typer.Option(help="Keep only this many layers.")] = None,
    engine_args: Annotated[
        str, typer.Option(metavar="JSON", help="Keywords of vllm.LLM, for both engines.")
    ] = "{}",
    together: Annotated[
        bool, typer.Option("--together", help="Load both engines at once, and time them in turns.")
    ] = False,
    out: Out = _OUT,
    as_json: Json = False,
) -> None:
    """Prefill and decode in a real vLLM on seeded weights, with and without the plug-in."""
    from moetune.bench.seeded_model import BUILT_IN_MODELS, QWEN3_30B_A3B, model_config
    from moetune.bench.serve import run
    from moetune.models.source import load_model_document

    options = parse_json(engine_args, "--engine-args")
    if not isinstance(options, dict):
        raise InputError('--engine-args must be a JSON object, like {"max_num_seqs": 512}')
    if model is None:
        base = QWEN3_30B_A3B
    elif model in BUILT_IN_MODELS and not Path(model).exists():
        base = BUILT_IN_MODELS[model]
    else:
        base = load_model_document(model)
    config = model_config(base, dtype and dtype_name(dtype), layers)
    _check_folder(out)
    if util.find_spec("vllm") is None:
        raise InputError("bench serve needs vLLM, which is not installed")
    out.mkdir(parents=True, exist_ok=True)
    report = run(config, options, together, out, note)
    note(f"Wrote {_print_and_save(report, out, as_json)}.txt and .json.")
    report.check_agreement()


def _layers(
    flags: ShapeFlags, shapes: Sequence[str] | None, tokens: str | None
) -> tuple[Sequence[Shape], Sequence[int]]:
    named = [_on_rank(parse_shape(text), flags.ep) for text in shapes or ()]
    if flags.given and not (shapes and flags == ShapeFlags(ep=flags.ep)):
        named.insert(0, flags.settled(NATIVE).complete())
    counts: Sequence[int] = cases.OTHER_TOKENS if named else cases.REFERENCE_TOKENS
    if tokens is not None:
        counts = parse_numbers("token counts", tokens)
    for count in counts:
        check_size("a token count", count, MAX_TOKENS)
    return named or cases.REFERENCE_LAYERS, counts


def _check_gpt_oss(layers: Sequence[Shape]) -> None:
    changed = [one for one in layers if one.weights is MXFP4]
    if not changed:
        raise InputError("--gpt-oss is for MXFP4 layers, and none was named")
    if any(one.ep_size > 1 or one.activation != "silu" for one in changed):
        raise InputError("--gpt-oss has its own gate and routing: it takes no activation or --ep")


def _on_rank(shape: Shape, ep_size: int | None) -> Shape:
    if ep_size is None:
        return shape
    check_size("--ep", ep_size, MAX_EXPERTS)
    return shape.in_variant(ep_size)


def _check_folder(out: Path) -> None:
    if any(path.exists() and not path.is_dir() for path in (out, *out.parents)):
        raise InputError(f"--out must be a folder, and {out} cannot be one")


def _names(peers: str | None) -> list[str] | None:
    if peers is None:
        return None
    return [name for name in peers.lower().replace(",", " ").split() if name != "none"]


@contextmanager
def _measuring(benchmark: str, out: Path) -> Iterator["Report"]:
    from moetune.spec.devices import local_device

    _check_folder(out)
    local_device()  # says so if torch or a GPU is missing
    import torch

    from moetune.bench.report import Report
    from moetune.tuner.workers.cuda import Card

    try:
        with redirect_stdout(sys.stderr), torch.no_grad():  # peers log to stdout
            yield Report(benchmark, Card(), _show_progress)
    except torch.OutOfMemoryError:
        raise MoetuneError("this benchmark's tensors do not fit in the GPU's memory") from None


def _show_progress(row: "Row") -> None:
    times = ", ".join(f"{name} {us:.1f} us" for name, us in row.outcome.latency_us.items())
    note(f"{row.label}: {times}")


def _print_and_save(report: "Report | ServeReport", out: Path, as_json: bool, *more: Table) -> Path:
    """Returns the files' path, less the suffix."""
    with redirect_stdout(io.StringIO()) as text:
        for columns, rows in (*more, report.table()):
            print_table(columns, rows)
            say()
        for line in report.notes():
            say(line)
    document = report.to_dict()
    if as_json:
        print_json(document)
    else:
        print(text.getvalue(), end="")
    stem = out / report.benchmark
    write_atomic(stem.with_suffix(".txt"), text.getvalue())
    write_atomic(stem.with_suffix(".json"), json.dumps(document, indent=1))
    return stem


def _publish(report: "Report", out: Path, as_json: bool, *more: Table) -> None:
    stem = _print_and_save(report, out, as_json, *more)
    if util.find_spec("matplotlib") is None:
        note(f"Wrote {stem}.txt and .json; the plot needs moetune's bench extra.")
        return
    from moetune.bench.plot import save_plot

    save_plot(report, stem.with_suffix(".png"))
    note(f"Wrote {stem}.txt, .json and .png.")
