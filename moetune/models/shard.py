"""From a whole model to the layers that its ranks run."""

from dataclasses import replace

from moetune.errors import InputError
from moetune.models.config import Model
from moetune.models.deployment import Deployment
from moetune.models.dtype import engines_only, unsupported
from moetune.models.partial_shape import PartialShape
from moetune.spec import check_top_k
from moetune.targets import Target, get_target
from moetune.targets.engine.formats import group_size
from moetune.targets.table_owners import table_owners
from moetune.weights import INT8, dtypes


def shard(
    model: Model, deployment: Deployment, target: Target, given: PartialShape
) -> list[PartialShape]:
    """Each layer that some rank runs under `target`: two if the ranks do not divide the experts.

    Fields in `given` are per rank already, and are kept.
    """
    routed = None if given.experts else model.experts  # first, so that a dense model is called so
    sharding = target.sharding
    split = sharding.split(deployment)
    fused = _fused_experts(model, deployment, target, given.experts)
    layer = replace(
        given,
        dtype=given.dtype or _model_dtype(model, target),
        ffn=given.ffn or sharding.rank_width(model, split),
        top_k=given.top_k or model.top_k + fused,
        hidden=given.hidden or model.hidden,
        activation=given.activation or model.activation,
        ep_size=split.ep if split.ep > 1 else given.ep_size,
    )
    if given.dtype and model.quant_method and not model.has_dtype(given.dtype):
        layer = layer.noting(
            f"the checkpoint is quantised by {model.quant_method}, and its server may not read a"
            f" table for {given.dtype}"
        )
    if layer.dtype not in dtypes() and model.has_dtype(layer.dtype or ""):
        layer = replace(layer, refusal=str(unsupported(model.location, model.quantization)))
    if given.ffn is None:
        layer = sharding.padded(layer, model)
    layer = _as_loaded(layer, model, target)
    left_open = [name for name in model.ASSUMABLE if getattr(given, name) is None]
    layer = layer.noting(*model.assumptions(left_open), *sharding.notes(model, deployment, fused))
    if routed is None:
        layers = [layer if given.top_k or layer.ep_size else _with_top_k_cut(layer)]
    else:
        check_top_k(layer.top_k, routed + fused)
        counts = sharding.rank_experts(routed + deployment.redundant_experts, split)
        layers = [
            replace(layer, experts=experts + fused, ranks=ranks if len(counts) > 1 else None)
            for experts, ranks in counts.items()
        ]
    layers = [one.as_keyed() for one in layers]
    if given.ffn is None:
        _check_blocks(model, layers[0], target)
    return layers


def fused_in(model: Model, experts: int) -> int:
    """The shared experts that a rank's count shows to be fused, as 257 does."""
    whole, shared = model.experts, model.shared_experts
    is_fused = whole % experts and experts > shared and not whole % (experts - shared)
    return shared if is_fused else 0


def _as_loaded(layer: PartialShape, model: Model, target: Target) -> PartialShape:
    dtype = target.sharding.rank_dtype(layer, model)
    if dtype != layer.dtype and group_size(dtype or ""):
        layer = layer.noting(
            f"F={layer.ffn} cuts through the groups of {layer.dtype}; with --quantization"
            f" moe_wna16, {target.title} splits them into those of {dtype}"
        )
    return replace(layer, dtype=dtype)


def _with_top_k_cut(layer: PartialShape) -> PartialShape:
    if not (layer.experts and layer.top_k) or layer.top_k <= layer.experts:
        return layer
    return replace(layer, top_k=layer.experts).noting(
        f"top-k is {layer.top_k}, but a token meets at most this rank's {layer.experts} experts"
    )


def _model_dtype(model: Model, target: Target) -> str:
    """A target with table files can name one for a format that it cannot be tuned in."""
    if model.dtype not in dtypes() and target.table_files is None:
        error = unsupported(model.location, model.quantization)
        raise InputError(
            f"{error}. `moetune plan --target {'|'.join(table_owners())}` names the engine's file"
        )
    if model.dtype in {one.name for one in INT8} - set(target.dtypes) and not target.table_files:
        raise engines_only(model.location, model.quantization)
    return model.dtype


def _check_blocks(model: Model, layer: PartialShape, target: Target) -> None:
    """Refuse a split that cuts through a block of scales, unless the server can mend that."""
    if layer.dtype not in target.dtypes:
        return
    shape = layer.complete()
    if target.sharding.loads_scales(model, shape):
        return
    advice = "use a smaller --tp, or expert parallelism"
    for engine in map(get_target, table_owners()):
        if shape.dtype in engine.dtypes and engine.sharding.loads_scales(model, shape):
            advice += f"; --target {engine.name} splits the blocks"
    method = f" from {model.quant_method}" if model.quant_method else ""
    raise InputError(
        f"the expert width on each rank, {shape.ffn}, does not divide into {shape.dtype}'s blocks"
        f" of {max(shape.weights.scale_block or (1,))}, and {target.title} cannot split these"
        f" scales{method}: {advice}"
    )


def _fused_experts(
    model: Model, deployment: Deployment, target: Target, experts: int | None
) -> int:
    """How many shared experts run as routed ones that every token picks."""
    shared = model.shared_experts
    if deployment.fuse_shared is not None:
        if deployment.fuse_shared and not shared:
            raise InputError(f"{model.location} has no shared expert of the routed experts' shape")
        return shared if deployment.fuse_shared else 0
    if not shared:
        return 0
    if experts is not None:
        return fused_in(model, experts)
    return target.sharding.fused_shared_experts(model, deployment)
