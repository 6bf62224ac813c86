"""From a whole model to the layer that one rank runs."""

from dataclasses import dataclass

from moetune.errors import InputError
from moetune.models.config import Model
from moetune.models.dtype import DEFAULT_DTYPE
from moetune.spec import MAX_EXPERTS, Shape, check_size
from moetune.targets import Target, get_target
from moetune.targets.table_owners import dtypes_called, table_owners
from moetune.weights import dtypes

SIZE_FLAGS = {"experts": "--experts", "top_k": "--top-k", "hidden": "--hidden", "ffn": "--ffn"}


@dataclass(frozen=True, slots=True)
class PartialShape:
    """What is known of one rank's layer; None where nothing is."""

    experts: int | None = None
    top_k: int | None = None
    hidden: int | None = None
    ffn: int | None = None
    dtype: str | None = None
    activation: str | None = None
    notes: tuple[str, ...] = ()  # what the user should know of how it was derived

    @property
    def missing(self) -> list[str]:
        return [name for name in SIZE_FLAGS if getattr(self, name) is None]

    def complete(self) -> Shape:
        if self.experts is None or self.top_k is None or self.hidden is None or self.ffn is None:
            flags = ", ".join(SIZE_FLAGS[name] for name in self.missing)
            raise InputError(f"the shape is incomplete: give {flags}, or --model")
        dtype = self.dtype or DEFAULT_DTYPE
        if dtype not in dtypes():  # it may be the word of a target's own files and scripts
            dtype = next(iter(dtypes_called(dtype)), dtype)
        activation = self.activation or "silu"
        return Shape(self.experts, self.top_k, self.hidden, self.ffn, dtype, activation)


@dataclass(frozen=True, slots=True)
class Deployment:
    """How a model is spread over GPUs. Experts are split `ep` ways, and each over the rest."""

    tp: int = 1
    ep: int = 1
    fuse_shared: bool | None = None  # None leaves it to the target

    def __post_init__(self) -> None:
        check_size("--tp", self.tp, MAX_EXPERTS)
        check_size("--ep", self.ep, MAX_EXPERTS)
        if max(self.tp, self.ep) % min(self.tp, self.ep):
            raise InputError(f"--ep {self.ep} does not divide --tp {self.tp}")


def shard(
    model: Model, deployment: Deployment, target: Target, given: PartialShape
) -> PartialShape:
    """One rank's layer under `target`. Fields in `given` are per rank already, and are kept."""
    tp, ep = deployment.tp, deployment.ep
    notes = list(given.notes)
    routed = None if given.experts else model.experts  # first, so that a dense model is called so
    dtype = given.dtype or model.dtype
    target.sharding.check_split(deployment)
    fused = _fused_experts(model, deployment, target, given.experts)
    if fused:
        notes.append(
            f"E and top-k include {fused} fused shared expert; give --disable-shared-experts-fusion"
            " if the server runs without that"
        )
    experts = given.experts or _divide(routed or 0, ep, "the expert count", f"--ep {ep}") + fused
    ffn = given.ffn or _divide(model.ffn, max(tp // ep, 1), "the expert width", f"--tp {tp}")
    top_k = given.top_k or model.top_k + fused
    if given.top_k is None and experts < top_k <= (routed or MAX_EXPERTS) + fused:
        notes.append(f"top-k is {top_k}, but a token meets at most this rank's {experts} experts")
        top_k = experts
    if given.activation is None and model.activation_variant:
        notes.append(
            f"the model's activation is {model.activation_variant}; it is tuned as gated SiLU,"
            " which has the same GEMMs, and moetune's own kernels do not compute it"
        )
    hidden, activation = given.hidden or model.hidden, given.activation or model.activation
    shape = Shape(experts, top_k, hidden, ffn, dtype, activation)
    if given.ffn is None:
        _check_blocks(shape, target, tp)
    return PartialShape(experts, top_k, hidden, ffn, dtype, activation, tuple(notes))


def is_share(model: Model, experts: int, ffn: int) -> bool:
    """Whether some split of the model gives a rank these sizes, shared experts fused or not."""
    counts = (experts, experts - model.shared_experts)
    return not model.ffn % ffn and any(n > 0 and not model.experts % n for n in counts)


def _check_blocks(shape: Shape, target: Target, tp: int) -> None:
    """Refuse a split that cuts through a block of scales."""
    block = target.sharding.scale_block(shape)
    if block is None or shape.ffn % max(block) == 0:
        return
    advice = "use a smaller --tp, or --ep"
    for name in table_owners():
        other = get_target(name).sharding.scale_block(shape)
        if other and shape.ffn % max(other) == 0:
            advice += f", or --target {name}, which uses blocks of {max(other)}"
    raise InputError(
        f"the expert width on each rank, {shape.ffn} with --tp {tp}, does not divide into"
        f" {shape.dtype}'s blocks of {max(block)}: {advice}"
    )


def _divide(size: int, parts: int, what: str, flag: str) -> int:
    if size % parts:
        raise InputError(f"{what}, {size}, does not divide by {parts} ({flag})")
    return size // parts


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
        # A count such as 257, from a flag or the engine's own warning, settles it.
        whole = model.experts
        return (
            shared if whole % experts and experts > shared and not whole % (experts - shared) else 0
        )
    return target.sharding.fused_shared_experts(model, deployment)
