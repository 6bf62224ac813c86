"""`moetune plan`: the layer that one rank runs, and the file that each engine will look for."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from moetune.cli.gpu import local_gpu
from moetune.cli.options import Json
from moetune.cli.output import print_json, say
from moetune.cli.shape import ShapeFlags, ask_for_missing, with_shape
from moetune.errors import InputError
from moetune.spec import TARGETS, check_choice
from moetune.targets.engine.names import ENGINES, file_name

_ANY_DEVICE = "<device>"


def register(app: typer.Typer) -> None:
    app.command()(plan)


@with_shape
def plan(
    shape: ShapeFlags,
    target: Annotated[
        str, typer.Option(help="Whose arithmetic: native, vllm or sglang.")
    ] = "native",
    device: Annotated[
        str | None, typer.Option(help="The GPU to name files for. Default: this machine's.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show one rank's layer and each engine's file name for it. Needs no GPU."""
    check_choice("target", target, TARGETS)
    known = ask_for_missing(shape, shape.partial(target))
    layer = known.complete()
    if not device and (gpu := local_gpu()):
        device = gpu.name
    engines: dict[str, dict[str, Any]] = {}
    # A warning's E is one engine's, and says nothing certain of the other's.
    for engine in [target] if shape.missing_table and target in ENGINES else ENGINES:
        try:
            own = known if engine == target or shape.missing_table else shape.partial(engine)
            served = own.complete()
        except InputError as error:
            engines[engine] = {"file": None, "notes": [str(error)]}
            continue
        notes = [note for note in own.notes if note not in known.notes]
        name = file_name(engine, device or _ANY_DEVICE, served)
        engines[engine] = {"file": name, **asdict(served), "notes": notes}
    if as_json:
        deployment = shape.deployment
        context = {"target": target, "device": device, "tp": deployment.tp, "ep": deployment.ep}
        print_json({**asdict(layer), **context, "notes": known.notes, "engines": engines})
        return
    say(f"Per rank  {layer.as_flags()}")
    for note in known.notes:
        say(f"{'':10}{note}")
    for engine, found in engines.items():
        say(f"{ENGINES[engine].title:10}{found['file'] or 'no file'}")
        for note in found["notes"]:
            say(f"{'':10}{note}")
    if device is None:
        say(f"No GPU here: give --device to fill in {_ANY_DEVICE}.")
