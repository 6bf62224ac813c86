"""`moetune plan`: the layer that one rank runs, and the file that each engine will look for."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from moetune.cli.gpu import local_gpu
from moetune.cli.options import TARGET_CHOICES, Json
from moetune.cli.output import print_json, say
from moetune.cli.shape import PartialShape, ShapeFlags, ask_for_missing, with_shape
from moetune.errors import InputError
from moetune.spec import Shape
from moetune.targets import NATIVE, Target, get_target, load_target
from moetune.targets.table_owners import table_owners

_ANY_DEVICE = "<device>"


def register(app: typer.Typer) -> None:
    app.command()(plan)


@with_shape
def plan(
    shape: ShapeFlags,
    target: Annotated[
        str, typer.Option(metavar=TARGET_CHOICES, help="Whose rules split the model.")
    ] = NATIVE,
    device: Annotated[
        str | None, typer.Option(help="The GPU to name files for. Default: this machine's.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show one rank's layer and each engine's file name for it. Needs no GPU."""
    kernel = load_target(target)
    known = ask_for_missing(shape, shape.partial(kernel.name))
    layer = known.complete()
    if not device and (gpu := local_gpu()):
        device = gpu.name
    engines = _engine_files(shape, kernel, known, device or _ANY_DEVICE)
    notes = list(known.notes)
    if kernel.name not in engines and (why := _why_unsupported(kernel, layer)):
        notes.append(why)
    if as_json:
        split = {"tp": shape.deployment.tp, "ep": shape.deployment.ep}
        context = {"target": kernel.name, "device": device, **split}
        print_json({**asdict(layer), **context, "notes": notes, "engines": engines})
        return
    _show("Per rank", layer.as_flags(), notes)
    for name, found in engines.items():
        _show(get_target(name).title, found["file"] or "no file", found["notes"])
    if device is None:
        say(f"No GPU here: give --device to fill in {_ANY_DEVICE}.")


def _engine_files(
    flags: ShapeFlags, chosen: Target, known: PartialShape, device: str
) -> dict[str, dict[str, Any]]:
    """For each target with table files: its own layer and file name, or why it has none."""
    owners = table_owners()
    if flags.missing_table and chosen.name in owners:
        # A warning's E is one engine's, and says nothing certain of another's.
        owners = {chosen.name: owners[chosen.name]}
    found: dict[str, dict[str, Any]] = {}
    for name, files in owners.items():
        try:
            own = known if name == chosen.name or flags.missing_table else flags.partial(name)
            layer = own.complete()
            get_target(name).check_shape(layer)
        except InputError as error:
            found[name] = {"file": None, "notes": [str(error)]}
            continue
        notes = [note for note in own.notes if note not in known.notes]
        found[name] = {"file": files.file_name(device, layer), **asdict(layer), "notes": notes}
    return found


def _why_unsupported(target: Target, layer: Shape) -> str | None:
    try:
        target.check_shape(layer)
    except InputError as error:
        return str(error)
    return None


def _show(label: str, text: str, notes: list[str]) -> None:
    say(f"{label:9} {text}")
    for note in notes:
        say(f"{'':10}{note}")
