"""The layer that an engine's warning names. The line is the truth: a flag can only add to it."""

from contextlib import suppress
from dataclasses import replace

from moetune.errors import InputError
from moetune.models.config import Model
from moetune.models.deployment import Deployment
from moetune.models.dtype import FP8_WORD, is_fp8
from moetune.models.partial_shape import PartialShape
from moetune.models.shard import fused_in
from moetune.targets import get_target
from moetune.targets.table_files import MissingTable
from moetune.targets.table_owners import table_owners
from moetune.weights import BLOCK64_FP8, CHANNEL_FP8, TENSOR_FP8


def leads_away(flag: str, table: MissingTable) -> InputError:
    return InputError(
        f"{flag} leads away from the file that the warning names, {table.file}: leave out the flag"
        " or the warning"
    )


def with_warning(
    flags: PartialShape, table: MissingTable, model: Model | None, deployment: Deployment
) -> PartialShape:
    """What the flags say, with the warning's E, F and dtype."""
    if flags.experts not in (None, table.experts):
        raise leads_away(f"--experts {flags.experts}", table)
    if flags.ffn not in (None, table.width):
        raise leads_away(f"--ffn {flags.ffn}", table)
    dtype = _dtype(flags.dtype, table, model)
    layer = replace(flags, experts=table.experts, ffn=table.width, dtype=dtype).noting(*table.notes)
    if dtype == TENSOR_FP8.name and CHANNEL_FP8.name in table.dtypes and not (flags.dtype or model):
        layer = layer.noting(
            f"{CHANNEL_FP8.name} reads the same file; {dtype} is assumed, and --model or --dtype"
            " changes that"
        )
    if model is None:
        return layer
    try:
        is_share = _is_share(model, table)
    except InputError:  # the warning stands in for what the model lacks
        return layer
    if deployment.fuse_shared is None:
        fused = fused_in(model, table.experts)
    else:
        fused = model.shared_experts * deployment.fuse_shared
        if fused != fused_in(model, table.experts) and is_share:
            raise leads_away("the flag for shared experts' fusion", table)
    if replace(deployment, fuse_shared=None) != Deployment():
        _check_split(model, deployment, table, table.experts - fused)
        return layer
    return _with_implied_split(layer, model, table.experts - fused, is_share)


def _dtype(asked: str | None, table: MissingTable, model: Model | None) -> str:
    usual = table.dtypes[0]
    if asked is not None and not (asked == FP8_WORD and is_fp8(usual)):
        if not _reads(table, asked):
            raise leads_away(f"--dtype {asked}", table)
        return model.dtype_called(asked) if model else asked
    # Formats may share a file, and the model tells them apart. But a server may also quantise.
    with suppress(InputError):
        if model and _reads(table, model.dtype):
            return model.dtype
    return usual


def _reads(table: MissingTable, dtype: str) -> bool:
    if dtype in (*table.dtypes, *get_target(table.target).dtypes, BLOCK64_FP8.name):
        return dtype in table.dtypes
    return table_owners()[table.target].imported_as(table.width, dtype) == table.imported_as


def _check_split(model: Model, deployment: Deployment, table: MissingTable, routed: int) -> None:
    sharding = get_target(table.target).sharding
    split = sharding.split(deployment)
    counts = sharding.rank_experts(model.experts + deployment.redundant_experts, split)
    width = sharding.rank_width(model, split)
    if routed not in counts or width != table.width:
        sizes = f"E={' or '.join(map(str, counts))} and F={width}"
        raise leads_away(f"the split by --tp, --dp and --ep, which gives {sizes},", table)


def _is_share(model: Model, table: MissingTable) -> bool:
    """Whether some split gives a rank the warning's sizes, the shared experts fused or not."""
    routed = table.experts - fused_in(model, table.experts)
    return not model.ffn % table.width and routed <= model.experts


def _with_implied_split(
    layer: PartialShape, model: Model, routed: int, is_share: bool
) -> PartialShape:
    whole = model.experts
    ep_size = max(round(whole / max(routed, 1)), 1)
    if not is_share or (ep_size == 1 and routed != whole):
        # H and top-k from the wrong model would tune a layer that nobody runs.
        return layer.noting(
            f"the warning's E and N are no rank's share of {whole} experts of width {model.ffn};"
            " unless the engine pads them, --model is another model"
        )
    if ep_size == 1:
        return layer
    return replace(layer, ep_size=ep_size).noting(
        f"the warning has {routed} of the model's {whole} experts, so --ep {ep_size} is assumed"
    )
