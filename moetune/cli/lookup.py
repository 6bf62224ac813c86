"""`moetune lookup`: the config for one layer and token count."""

from dataclasses import replace
from typing import Annotated

import typer

from moetune.cli.filters import check_triton
from moetune.cli.gpu import local_gpu
from moetune.cli.ops import checked_variant
from moetune.cli.options import DeviceName, Json, Layout, Op, Routing, Target, Unordered
from moetune.cli.output import config_text, print_json, say
from moetune.cli.shape import PartialShape, with_shape
from moetune.cli.stores import AnyStore, DbOrService, open_store
from moetune.errors import InputError
from moetune.ops import OPS
from moetune.spec import EXPERTS
from moetune.table.answers import by_packed_width, look_up
from moetune.table.query import Answer, Query
from moetune.targets import get_target, load_target


@with_shape
def lookup(
    shape: PartialShape,
    tokens: Annotated[int, typer.Option("--tokens", help="T, tokens before top-k expansion.")],
    device: DeviceName = None,
    target: Target = None,
    routing: Routing = None,
    op: Op = None,
    layout: Layout = None,
    unordered: Unordered = False,
    triton: Annotated[
        str | None,
        typer.Option(help="Answer for this Triton version. Default: the installed one."),
    ] = None,
    db: DbOrService = None,
    as_json: Json = False,
) -> None:
    """Show the config for a layer and a token count, and how it was chosen.

    Without --device, the device is this machine's GPU, else the only one stored.
    With --op grouped_mm, --experts is G, --hidden K, --ffn N, and --tokens all groups' rows.
    """
    if shape.experts is None or shape.hidden is None or shape.ffn is None:
        raise InputError("lookup needs --experts, --hidden and --ffn, or --model")
    target = target and load_target(target).name
    variant = checked_variant(op, layout, target, unordered, shape.ep_size) or None
    check_triton(triton)
    with open_store(db) as store:
        limits = local_gpu() if device is None else None
        if device is None:
            device = limits.name if limits else _only_device(store)
        query = Query(
            device, shape.experts, tokens, shape.hidden, shape.ffn, shape.top_k, shape.dtype,
            shape.activation, target, op, routing, variant,
        )  # fmt: skip
        ffn = None if by_packed_width(query) else query.ffn  # None reads every width
        table = store.table(device, experts=query.experts, ffn=ffn)
        if not (limits or table.entries or table.find_device(device)):
            # Only the device's other rows can show that it is known.
            store.check_device(device)
            table = store.table(device)
    answer = look_up(table, query, device=limits)
    if triton is not None:
        toolchain = replace(get_target(answer.key.target).toolchain(), triton=triton)
        answer = look_up(table, query, toolchain, limits)
    if as_json:
        print_json(answer.to_dict())
    else:
        _show(answer)


def _only_device(store: AnyStore) -> str:
    names = store.device_names()
    if len(names) != 1:
        stored = ", ".join(names) or "none"
        raise InputError(f"no GPU was found here, so give --device (stored devices: {stored})")
    return names[0]


def _show(answer: Answer) -> None:
    key = answer.key
    say(f"match    {answer.match}{' (stale)' if answer.stale else ''}")
    details = [key.device, f"{key.target} kernel", key.dtype]
    if key.op != EXPERTS:
        details.append(key.op)
    # An imported row's variant only tells its file from others.
    if key.variant and key.op in OPS and key.variant in OPS[key.op].variants:
        details.append(key.variant)
    say(f"for      {', '.join(details)}")
    say(f"config   {config_text(answer.config)}")
    if answer.entry and answer.entry.latency_us:
        say(f"latency  {answer.entry.latency_us:.1f} us at T={answer.entry.key.tokens}")
    say(f"reason   {answer.reason}")


def register(app: typer.Typer) -> None:
    app.command()(lookup)
