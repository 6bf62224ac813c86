"""`moetune plan`: the layer that one rank runs, and the file that each engine will look for."""

import re
from dataclasses import asdict, replace
from difflib import get_close_matches
from typing import Annotated, Any

import typer

from moetune.cli.gpu import local_gpu
from moetune.cli.options import Json, Target
from moetune.cli.output import print_json, say, say_wrapped
from moetune.cli.shape import PartialShape, ShapeFlags, with_shape
from moetune.errors import InputError, UnknownDeviceError
from moetune.models.dtype import DEFAULT_DTYPE
from moetune.spec.devices import CATALOGUE, find_device, whole_card
from moetune.targets import NATIVE, get_target, load_target
from moetune.targets.table_owners import table_owners
from moetune.weights import dtypes

_ANY_DEVICE = "<device>"
_LABEL_WIDTH = 10


def register(app: typer.Typer) -> None:
    app.command()(plan)


@with_shape
def plan(
    shape: ShapeFlags,
    target: Target = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The GPU to name files for. Default: this machine's."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show one rank's layer and each engine's file name for it. Needs no GPU."""
    target = load_target(target or NATIVE).name
    layers = shape.whole_layers(target)
    if device and shape.warning_text is None:
        layers[0] = layers[0].noting(*_device_notes(device))
    elif not device and (gpu := local_gpu()):
        device = gpu.name
    planned = [_plan_layer(shape, target, layer, device or _ANY_DEVICE) for layer in layers]
    if as_json:
        deployment = shape.deployment
        ep = max(get_target(target).sharding.split(deployment).ep, layers[0].ep_size or 1)
        split = {"tp": deployment.tp, "ep": ep, "dp": deployment.dp}
        print_json({**planned[0], "target": target, "device": device, **split, "layers": planned})
        return
    for layer, found in zip(layers, planned, strict=True):
        label = f"{layer.ranks} rank{'s' * (layer.ranks != 1)}" if layer.ranks else "Per rank"
        _show(label, _flags(replace(layer, dtype=found["dtype"])), found["notes"])
        for name, engine in found["engines"].items():
            _show(get_target(name).title, engine["file"] or "no file", engine["notes"])
    if device is None and shape.warning_text is None:
        say(f"No GPU here: give --device to fill in {_ANY_DEVICE}.")


def _plan_layer(flags: ShapeFlags, target: str, layer: PartialShape, device: str) -> dict[str, Any]:
    fields, notes = _fields(layer), list(layer.notes)
    table, owners = flags.missing_table(target), table_owners()
    if table:  # one engine's E says nothing certain of another's
        engines = {table.target: {"file": table.file, **fields, "notes": []}}
    else:
        engines = {name: _engine_file(flags, name, target, layer, device) for name in owners}
    is_named = table or engines.get(target, {}).get("file")
    try:
        get_target(target).check_shape(shape := layer.complete())
        fields["dtype"] = shape.dtype  # which an engine's word may have stood for
    except InputError as error:
        if fields["dtype"] not in dtypes() and not is_named:
            raise
        if is_named or target not in engines:
            notes.append(str(error))
    return {**fields, "ranks": layer.ranks, "notes": notes, "engines": engines}


def _engine_file(
    flags: ShapeFlags, name: str, target: str, layer: PartialShape, device: str
) -> dict[str, Any]:
    """This target's own layer and file name, or why it has none."""
    engine, files = get_target(name), table_owners()[name]
    try:
        own = layer if name == target else _same_ranks(flags.layers(name), layer)
        own = replace(own, dtype=engine.sharding.rank_dtype(own, flags.whole_model))
        dtype = own.dtype or DEFAULT_DTYPE
        if dtype in engine.dtypes:
            engine.check_shape(own.complete())
        else:
            file = files.untunable_file_name(device, own.sizes(), dtype)
    except InputError as error:
        return {"file": None, "notes": [str(error)]}
    if dtype in engine.dtypes:
        file = files.file_name(device, own.complete())
    notes = [note for note in own.notes if note not in layer.notes]
    return {"file": file, **_fields(own), "notes": notes}


def _same_ranks(layers: list[PartialShape], layer: PartialShape) -> PartialShape:
    return next((one for one in layers if one.experts == layer.experts), layers[0])


def _fields(layer: PartialShape) -> dict[str, Any]:
    shape = layer.sizes()
    return {**asdict(shape), "dtype": layer.dtype or DEFAULT_DTYPE, "variant": shape.variant}


def _flags(layer: PartialShape) -> str:
    flags = layer.sizes().as_flags()
    return flags.replace(f"--dtype {DEFAULT_DTYPE}", f"--dtype {layer.dtype or DEFAULT_DTYPE}")


def _device_notes(name: str) -> list[str]:
    """A file is named after the driver's name for the GPU, so a short name yields a dead file."""
    if find_device(whole_card(name)):
        return []
    known = [device.name for device in CATALOGUE]
    longer = [full for full in known if _words(name) and _words(name) < _words(full)]
    if longer and not _words(name) & {"nvidia", "amd"}:
        raise UnknownDeviceError(f"unknown device {name!r}: did you mean {', '.join(longer)}?")
    close = longer or get_close_matches(name, known, cutoff=0.8)
    hint = f" (did you mean {', '.join(close)}?)" if close else ""
    return [f"{name!r} is used as typed, and must be the driver's whole name for the GPU{hint}"]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.casefold()))


def _show(label: str, text: str, notes: list[str]) -> None:
    say(f"{label:{_LABEL_WIDTH - 1}} {text}")  # on one line, to be copied
    for note in notes:
        say_wrapped(note, indent=_LABEL_WIDTH)
