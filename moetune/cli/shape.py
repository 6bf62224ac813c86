"""The SHAPE flags, declared once for every command that takes a layer."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import Annotated, Any, get_type_hints

import typer

from moetune.cli.output import note
from moetune.errors import InputError
from moetune.models.config import Model, read_model
from moetune.models.dtype import unsupported
from moetune.models.shard import SIZE_FLAGS, Deployment, PartialShape, is_share, shard
from moetune.spec import ACTIVATIONS, MAX_WIDTH, Shape, check_choice, check_size
from moetune.targets import NATIVE, load_target
from moetune.targets.table_files import MissingTable
from moetune.targets.table_owners import (
    MAX_WARNING_LENGTH,
    dtypes_called,
    parse_warning,
    table_owners,
)
from moetune.weights import dtype_name, dtypes

__all__ = ["PartialShape", "ShapeFlags", "with_shape"]

_QUESTIONS = {"hidden": "Hidden size (H)", "top_k": "Experts per token (top-k)"}


def _option(*names: str, text: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Shape", show_default=False, **settings)


@dataclass(frozen=True)
class ShapeFlags:
    """The flags as typed. Second spellings are those of the engines' own tuning scripts."""

    line: Annotated[
        str | None,
        typer.Argument(
            metavar="WARNING",
            help='An engine\'s "Using default MoE config" line, in quotes; - reads standard input.',
            show_default=False,
        ),
    ] = None
    warning: Annotated[str | None, typer.Option("--warning", hidden=True)] = None
    model: Annotated[
        str | None,
        _option("--model", "--model-path", text="A config.json, its folder, or a hub id."),
    ] = None
    tp: Annotated[
        int | None,
        _option("--tp", "--tp-size", "-tp", "--tensor-parallel-size", text="Tensor-parallel size."),
    ] = None
    ep: Annotated[int | None, _option("--ep", "--ep-size", text="Expert-parallel size.")] = None
    expert_parallel: Annotated[
        bool, _option("--enable-expert-parallel", "-enable-ep", text="Set --ep to --tp.")
    ] = False
    fuse_shared: Annotated[
        bool | None,
        _option(
            "--enforce-shared-experts-fusion/--disable-shared-experts-fusion",
            text="Count shared experts in E and top-k, or not. Default: as the target does.",
        ),
    ] = None
    model_prefix: Annotated[
        str | None, _option("--model-prefix", text="The nested config that holds the experts.")
    ] = None
    experts: Annotated[int | None, _option("--experts", text="E, experts on this rank.")] = None
    top_k: Annotated[int | None, _option("--top-k", "--topk", text="Experts per token.")] = None
    hidden: Annotated[int | None, _option("--hidden", text="H, an expert's input width.")] = None
    ffn: Annotated[int | None, _option("--ffn", text="F, an expert's width on this rank.")] = None
    dtype: Annotated[
        str | None,
        _option("--dtype", text=f"{', '.join(dtypes())}. Default: the model's, or bf16."),
    ] = None
    activation: Annotated[
        str | None,
        _option("--activation", text="silu, gelu, gelu_tanh or relu2; add _no_mul if not gated."),
    ] = None
    per_channel: Annotated[bool, typer.Option("--per-channel-quant", hidden=True)] = False
    # Accepted for old command lines. No code of a model is ever run.
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", hidden=True)] = False

    @property
    def given(self) -> bool:
        return self != ShapeFlags()

    @cached_property
    def missing_table(self) -> MissingTable | None:
        """What the pasted warning asks for, if there is one."""
        text = self.line if self.warning is None else self.warning
        if text is None:
            return None
        return parse_warning(sys.stdin.read(MAX_WARNING_LENGTH + 1) if text == "-" else text)

    @cached_property
    def whole_model(self) -> Model | None:
        return None if self.model is None else read_model(self.model, self.model_prefix)

    @property
    def deployment(self) -> Deployment:
        ep = 1 if self.ep is None else self.ep
        tp = ep if self.tp is None else self.tp
        return Deployment(
            tp, tp if self.expert_parallel and self.ep is None else ep, self.fuse_shared
        )

    def partial(self, target: str) -> PartialShape:
        """All that the flags say of the layer: its own flags, then the warning, then the model."""
        for name, flag in SIZE_FLAGS.items():
            if getattr(self, name) is not None:
                check_size(flag[2:], getattr(self, name), MAX_WIDTH)
        activation = None if self.activation is None else self.activation.lower()
        if activation is not None:
            check_choice("activation", activation, ACTIVATIONS)
        known = PartialShape(
            self.experts, self.top_k, self.hidden, self.ffn, self._dtype(), activation
        )
        if self.missing_table:
            known = self._with_warning(known, self.missing_table)
        deployment = self.deployment
        if self.whole_model:
            return shard(self.whole_model, deployment, load_target(target), known)
        if deployment.tp > 1 or deployment.ep > 1 or deployment.fuse_shared or self.model_prefix:
            raise InputError(
                "--tp, --ep and the other flags that split a model need --model; without it,"
                " --experts and --ffn are one rank's sizes"
            )
        return known

    def settled(self, target: str) -> PartialShape:
        """As `partial`, once the user has been asked for what is missing and shown the notes."""
        known = ask_for_missing(self, self.partial(target))
        for text in known.notes:
            note(f"note: {text}")
        return known

    def _dtype(self) -> str | None:
        name = "auto" if self.dtype is None else self.dtype.lower()
        if self.per_channel:
            raise unsupported("--per-channel-quant", "per-channel scales")
        if name == "auto":
            return None
        if self.whole_model and name not in dtypes() and (meanings := dtypes_called(name)):
            # The engines' scripts have one word for several formats, and the model says which.
            if self.whole_model.dtype not in meanings:
                raise unsupported(f"--dtype {name} on {self.model}", "per-tensor scales")
            return self.whole_model.dtype
        return dtype_name(name)

    def _with_warning(self, known: PartialShape, table: MissingTable) -> PartialShape:
        return replace(
            known,
            notes=self._doubts(table),
            experts=known.experts or table.experts,
            ffn=known.ffn or table.ffn,
            dtype=known.dtype or self._dtype_of(table),
        )

    def _dtype_of(self, table: MissingTable) -> str:
        usual, *others = table.dtypes
        if usual not in dtypes():
            raise unsupported("the warning's layer", usual)
        if others and self.whole_model:  # the file's name does not tell them apart; the model may
            with suppress(InputError):
                if self.whole_model.dtype in others:
                    return self.whole_model.dtype
        return usual

    def _doubts(self, table: MissingTable) -> tuple[str, ...]:
        """H and top-k from the wrong model would tune a layer that nobody runs."""
        with suppress(InputError):  # a flag may stand in for what the model lacks
            if (model := self.whole_model) and not is_share(model, table.experts, table.ffn):
                return (
                    f"the warning's E and N are no rank's share of {model.experts} experts of"
                    f" width {model.ffn}; unless the engine pads them, --model is another model",
                )
        return ()


def ask_for_missing(flags: ShapeFlags, known: PartialShape) -> PartialShape:
    """Add H and top-k, which a warning line lacks, by asking at the terminal."""
    if flags.missing_table is None or not known.missing:
        return known
    if not sys.stdin.isatty():
        names = " and ".join(SIZE_FLAGS[name] for name in known.missing)
        raise InputError(f"the warning gives E and F but not H or top-k: add {names}, or --model")
    answers = {name: typer.prompt(_QUESTIONS[name], type=int, err=True) for name in known.missing}
    return replace(known, **answers)


def with_shape(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `shape` parameter with the SHAPE flags.

    Its annotation says what the command gets: a `Shape`; `Shape | None`, None when no flag was
    given; a `PartialShape`, None for each field that was left out; or the `ShapeFlags` themselves.
    The command's `--target`, or else its `--format`, says how a model is split. A warning line
    fills `--target` and `--device` unless the user gave them.
    """
    hints = get_type_hints(command, include_extras=True)
    flag_parameters = inspect.signature(ShapeFlags).parameters

    @wraps(command)
    def run(*, shape_context: typer.Context, **values: Any) -> None:
        flags = ShapeFlags(**{name: values.pop(f"shape_{name}") for name in flag_parameters})
        names = {flag: p.name for p in shape_context.command.params for flag in p.opts if p.name}
        if table := flags.missing_table:
            for flag, value in (("--target", table.target), ("--device", table.device)):
                source = shape_context.get_parameter_source(names.get(flag, ""))
                if value and source is not None and source.name == "DEFAULT":
                    values[names[flag]] = value
        target = _sharding_target(values.get(names.get("--target", "")), values.get("format") or "")
        command(shape=_resolve(flags, hints["shape"], target), **values)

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


def _sharding_target(target: str | None, format: str) -> str:
    if target:
        return load_target(target).name
    if ":" in format:
        return load_target(format).name
    return format.lower() if format.lower() in table_owners() else NATIVE


def _resolve(flags: ShapeFlags, kind: object, target: str) -> object:
    if kind is ShapeFlags:
        return flags
    if kind == Shape | None and not flags.given:
        return None
    known = flags.settled(target)
    return known if kind is PartialShape else known.complete()
