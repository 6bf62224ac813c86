"""The flags that name a layer, and what they say together with a model and a warning."""

import sys
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import typer

from moetune.cli.output import note
from moetune.errors import InputError
from moetune.models.config import Model, read_model
from moetune.models.deployment import Deployment
from moetune.models.dtype import FP8_WORD, PER_CHANNEL, is_fp8
from moetune.models.from_warning import leads_away, with_warning
from moetune.models.partial_shape import SIZE_FLAGS, PartialShape
from moetune.models.shard import shard
from moetune.spec import ACTIVATIONS, MAX_WIDTH, check_choice, check_size
from moetune.targets import load_target
from moetune.targets.table_files import MissingTable
from moetune.targets.table_owners import MAX_WARNING_LENGTH, parse_warning
from moetune.weights import CHANNEL_FP8, CHANNEL_INT8, dtype_name, dtypes

_QUESTIONS = {"hidden": "Hidden size (H)", "top_k": "Experts per token (top-k)"}


def _option(*names: str, text: str, metavar: str | None = "N", panel: str = "Layer") -> Any:
    return typer.Option(
        *names, metavar=metavar, help=text, rich_help_panel=panel, show_default=False
    )


def _split_option(*names: str, text: str, metavar: str | None = "N") -> Any:
    return _option(*names, text=text, metavar=metavar, panel="How the server splits the model")


def line_argument(hidden: bool) -> Any:
    return typer.Argument(
        metavar="LOG_LINE",
        help='An engine\'s "Using default MoE config" warning, in quotes; - reads standard input.',
        show_default=False,
        hidden=hidden,
    )


@dataclass(frozen=True)
class ShapeFlags:
    """The flags as typed. Second spellings are those of the engines and their tuning scripts."""

    line: str | None = None  # the positional form of `warning`
    warning: Annotated[
        str | None,
        _option("--warning", metavar="LINE", text="The layer that an engine's warning names."),
    ] = None
    model: Annotated[
        str | None,
        _option(
            "--model",
            "--model-path",
            metavar="PATH",
            text="A config.json, its folder or a hub id.",
        ),
    ] = None
    model_prefix: Annotated[
        str | None,
        _option("--model-prefix", metavar="NAME", text="The nested config that holds the experts."),
    ] = None
    experts: Annotated[int | None, _option("--experts", text="E, experts on this rank.")] = None
    top_k: Annotated[int | None, _option("--top-k", "--topk", text="Experts per token.")] = None
    hidden: Annotated[int | None, _option("--hidden", text="H, an expert's input width.")] = None
    ffn: Annotated[int | None, _option("--ffn", text="F, an expert's width on this rank.")] = None
    dtype: Annotated[
        str | None,
        _option(
            "--dtype", metavar="NAME", text=f"{', '.join(dtypes())}. Default: the model's, or bf16."
        ),
    ] = None
    activation: Annotated[
        str | None,
        _option(
            "--activation",
            metavar="NAME",
            text="silu, gelu, gelu_tanh or relu2; add _no_mul if not gated.",
        ),
    ] = None
    tp: Annotated[
        int | None,
        _split_option(
            "--tp", "--tp-size", "-tp", "--tensor-parallel-size", text="Tensor-parallel size."
        ),
    ] = None
    dp: Annotated[
        int | None,
        _split_option(
            "--dp", "--dp-size", "-dp", "--data-parallel-size", text="Data-parallel size."
        ),
    ] = None
    ep: Annotated[
        int | None,
        _split_option("--ep", "--ep-size", "--expert-parallel-size", text="Expert-parallel size."),
    ] = None
    expert_parallel: Annotated[
        bool,
        _split_option(
            "--enable-expert-parallel",
            "-enable-ep",
            "-ep",
            metavar=None,
            text="Spread the experts over all ranks.",
        ),
    ] = False
    redundant_experts: Annotated[
        int,
        _split_option(
            "--redundant-experts",
            "--ep-num-redundant-experts",
            text="Copies of experts that balance the load.",
        ),
    ] = 0
    fuse_shared: Annotated[
        bool | None,
        _split_option(
            "--enforce-shared-experts-fusion/--disable-shared-experts-fusion",
            metavar=None,
            text="Count shared experts in E and top-k, or not. Default: as the target does.",
        ),
    ] = None
    # vLLM's context-parallel ranks share the expert layer, as its data-parallel ones do.
    pcp: Annotated[int, typer.Option("-pcp", "--prefill-context-parallel-size", hidden=True)] = 1
    moe_dp: Annotated[
        int, typer.Option("--moe-dp-size", "--moe-data-parallel-size", hidden=True)
    ] = 1
    per_channel: Annotated[bool, typer.Option("--per-channel-quant", hidden=True)] = False
    # Accepted for the scripts' command lines. No code of a model is ever run.
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", hidden=True)] = False

    @property
    def given(self) -> bool:
        return self != ShapeFlags()

    @cached_property
    def warning_text(self) -> str | None:
        text = self.line if self.warning is None else self.warning
        return sys.stdin.read(MAX_WARNING_LENGTH + 1) if text == "-" else text

    def missing_table(self, target: str | None) -> MissingTable | None:
        """What the pasted warning asks for, if there is one."""
        return None if self.warning_text is None else parse_warning(self.warning_text, target)

    @cached_property
    def whole_model(self) -> Model | None:
        return None if self.model is None else read_model(self.model, self.model_prefix)

    @property
    def deployment(self) -> Deployment:
        ep = 1 if self.ep is None else self.ep
        dp = 1 if self.dp is None else self.dp
        return Deployment(
            tp=(ep if self.dp is None else 1) if self.tp is None else self.tp,
            ep=ep,
            fuse_shared=self.fuse_shared,
            dp=dp * self.pcp,
            expert_parallel=self.expert_parallel and self.ep is None,
            moe_dp=self.moe_dp,
            redundant_experts=self.redundant_experts,
        )

    def layers(self, target: str) -> list[PartialShape]:
        """All that the flags, the warning and the model say of each layer that a rank runs."""
        kernel, known = load_target(target), self._typed()
        if table := self.missing_table(target):
            if kernel.table_files and table.target != target:
                raise leads_away(f"{target}, when the line is {table.target}'s,", table)
            known = with_warning(known, table, self.whole_model, self.deployment)
        if self.whole_model:
            return shard(self.whole_model, self.deployment, kernel, known)
        if table:
            known = replace(known, dtype=kernel.sharding.rank_dtype(known, None))
        return [replace(known, ep_size=self._ep_size_alone(target)).as_keyed()]

    def whole_layers(self, target: str) -> list[PartialShape]:
        """As `layers`, once the user has been asked for what a warning lacks."""
        layers = self.layers(target)
        if self.warning_text is None or self.whole_model:
            return layers
        layer = _ask_for_missing(layers[0]).as_keyed()
        if layer.activation is None:
            layer = layer.noting("gated SiLU is assumed; --activation or --model changes that")
        if layer.ep_size is None:
            layer = layer.noting("one rank is taken to hold every expert; --ep N changes that")
        return [layer]

    def settled(self, target: str, whole: bool = True) -> PartialShape:
        """For a command that takes one layer: the first, once the notes have been shown."""
        first, *others = self.whole_layers(target) if whole else self.layers(target)
        for other in others:
            first = first.noting(
                f"this is the layer of {first.ranks} ranks; the other {other.ranks} hold"
                f" {other.experts} experts, for which add --experts {other.experts}"
            )
        show_notes(first)
        return first

    def _typed(self) -> PartialShape:
        for name, flag in SIZE_FLAGS.items():
            if getattr(self, name) is not None:
                check_size(flag[2:], getattr(self, name), MAX_WIDTH)
        activation = None if self.activation is None else self.activation.lower()
        if activation is not None:
            check_choice("activation", activation, ACTIVATIONS)
        sizes = self.experts, self.top_k, self.hidden, self.ffn
        return PartialShape(*sizes, self._dtype(), activation, ep_size=self.ep)

    def _dtype(self) -> str | None:
        """`fp8_w8a8` is FP8 with the scales of the warning or the model, else per-tensor ones."""
        name = None if self.dtype is None or self.dtype.lower() == "auto" else self.dtype
        name = name and dtype_name(name)
        if self.per_channel:
            if name in (CHANNEL_FP8.name, CHANNEL_INT8.name):
                return name
            if name not in (None, FP8_WORD, "int8_w8a8"):
                raise InputError(f"--per-channel-quant does not go with --dtype {name}")
            return (name or FP8_WORD) + PER_CHANNEL
        model = self.whole_model if self.warning_text is None else None
        if name == FP8_WORD and model and is_fp8(model.dtype):
            return model.dtype
        return model.dtype_called(name) if model and name else name

    def _ep_size_alone(self, target: str) -> int | None:
        """With no model to split, the flags can only say among how many ranks routes are shared."""
        deployment = self.deployment
        ep_size = load_target(target).sharding.split(deployment).ep
        cuts = ep_size == 1 and deployment.tp * deployment.dp > 1
        if cuts or self.fuse_shared or self.redundant_experts or self.model_prefix:
            raise InputError(
                "--tp, --dp and the other flags that split a model need --model; without it,"
                " --experts and --ffn are one rank's sizes"
            )
        if self.expert_parallel and self.ep is self.tp is self.dp is None:
            raise InputError("--enable-expert-parallel needs --tp or --dp; or give --ep N")
        return ep_size if ep_size > 1 else self.ep


def show_notes(*layers: PartialShape) -> None:
    for text in dict.fromkeys(text for layer in layers for text in layer.notes):
        note(f"note: {text}")


def _ask_for_missing(known: PartialShape) -> PartialShape:
    """Add H and top-k, which a warning line lacks, by asking at the terminal."""
    if known.missing and not sys.stdin.isatty():
        names = " and ".join(SIZE_FLAGS[name] for name in known.missing)
        raise InputError(f"the warning gives E and F but not H or top-k: add {names}, or --model")
    answers = {name: typer.prompt(_QUESTIONS[name], type=int, err=True) for name in known.missing}
    return replace(known, **answers)
