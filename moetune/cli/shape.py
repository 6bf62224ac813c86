"""Gives a command the flags that name a layer."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Annotated, Any, get_type_hints

import typer

from moetune.cli.shape_flags import ShapeFlags, line_argument
from moetune.models.from_warning import leads_away
from moetune.models.partial_shape import PartialShape
from moetune.spec import Shape
from moetune.targets import NATIVE, load_target
from moetune.targets.table_files import MissingTable
from moetune.targets.table_owners import table_owners
from moetune.weights import dtypes

__all__ = ["PartialShape", "ShapeFlags", "with_shape"]

# These need the H and top-k that a warning lacks, and their help shows it as an argument.
_START_FROM_A_WARNING = ("plan", "tune", "lookup")


def with_shape(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `shape` parameter with the flags of `ShapeFlags`.

    Its annotation says what the command gets: a `Shape`; `Shape | None`, None when no flag was
    given; a `PartialShape` for choosing stored rows, None for each field that was left out; or the
    `ShapeFlags` themselves. The command's `--target`, or else its `--format`, says how a model is
    split. A warning line fills `--target` and `--device` unless the user gave them.
    """
    hints = get_type_hints(command, include_extras=True)
    takes_line = command.__name__ in _START_FROM_A_WARNING
    flag_parameters = dict(inspect.signature(ShapeFlags).parameters)
    flag_parameters["line"] = flag_parameters["line"].replace(
        annotation=Annotated[str | None, line_argument(hidden=not takes_line)]
    )

    @wraps(command)
    def run(*, shape_context: typer.Context, **values: Any) -> None:
        flags = ShapeFlags(**{name: values.pop(f"shape_{name}") for name in flag_parameters})
        names = {flag: p.name for p in shape_context.command.params for flag in p.opts if p.name}
        target = _named_target(values.get(names.get("--target", "")), values.get("format") or "")
        if table := flags.missing_table(target):
            if "--target" in names and target is None:
                values[names["--target"]] = target = table.target
            if "--device" in names:
                values[names["--device"]] = _device(values[names["--device"]], table)
        command(shape=_resolve(flags, hints["shape"], target or NATIVE, takes_line), **values)

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        *(
            parameter.replace(kind=keyword, annotation=hints[name])
            for name, parameter in inspect.signature(command).parameters.items()
            if name != "shape"
        ),
        *(p.replace(kind=keyword, name=f"shape_{name}") for name, p in flag_parameters.items()),
        inspect.Parameter("shape_context", keyword, annotation=typer.Context),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _named_target(target: str | None, format: str) -> str | None:
    if target:
        return load_target(target).name
    if ":" in format:
        return load_target(format).name
    return format.lower() if format.lower() in table_owners() else None


def _device(given: str | None, table: MissingTable) -> str | None:
    if given and table.device and not table_owners()[table.target].same_device(given, table.device):
        raise leads_away(f"--device {given!r}", table)
    return given or table.device or None


def _resolve(flags: ShapeFlags, kind: object, target: str, whole: bool) -> object:
    if kind is ShapeFlags:
        return flags
    if kind is PartialShape:
        return _as_stored(flags.settled(target, whole), flags, target)
    if kind == Shape | None and not flags.given:
        return None
    return flags.settled(target).complete()


def _as_stored(layer: PartialShape, flags: ShapeFlags, target: str) -> PartialShape:
    """A format that an engine is not tuned in has only imported rows, keyed by their file."""
    kernel = load_target(target)
    files = kernel.table_files
    if files is None or layer.dtype is None or layer.ffn is None or layer.dtype in kernel.dtypes:
        return layer
    if table := flags.missing_table(target):
        ffn, dtype = table.imported_as
    elif flags.whole_model or layer.dtype in dtypes():
        ffn, dtype = files.imported_as(layer.ffn, layer.dtype)
    else:  # typed as `list` shows them
        return layer
    return replace(layer, ffn=ffn, dtype=dtype, ep_size=None)
