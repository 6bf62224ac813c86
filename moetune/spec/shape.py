"""The problems that are tuned: an expert layer, or a bare grouped GEMM."""

from dataclasses import asdict, astuple, dataclass, field

from moetune.errors import InputError
from moetune.spec.checks import MAX_EXPERTS, MAX_WIDTH, check_choice, check_size, check_top_k
from moetune.weights import WeightFormat, dtypes, weight_format

EXPERTS = "experts"
EXPERTS_BACKWARD = "experts_backward"
GROUPED_MM = "grouped_mm"
UNORDERED = "unordered"  # the variant of a layer whose sum over routes may take any order
# In lower case, as table files are read.
LAYOUTS = ("gnk", "gkn")  # how a GEMM's B is stored, the default first
# A name without the suffix is gated: the up weights are [E, 2F, H], gate rows first.
ACTIVATIONS = (
    "silu", "gelu", "gelu_tanh", "relu2",
    "silu_no_mul", "gelu_no_mul", "gelu_tanh_no_mul", "relu2_no_mul",
)  # fmt: skip
# Gated functions that the kernels also run, and each one's usual limit. No key names them: they
# have the GEMMs of gated SiLU, and take its configs.
CLAMPED_SWIGLUS = {"swiglu_oai": 7.0, "swiglu_step": 7.0}
DEFAULT_TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)

MAX_EP_SIZE = 64  # more ranks than this share its rows


def layer_variant(ep_size: int = 1, unordered: bool = False) -> str:
    """A layer's `variant`: "", "unordered", "ep8" or "ep8-unordered"."""
    words = [f"ep{min(ep_size, MAX_EP_SIZE)}"] if ep_size > 1 else []
    return "-".join([*words, UNORDERED] if unordered else words)


_EP_SIZES = {
    layer_variant(ep_size, unordered): ep_size
    for unordered in (False, True)
    for ep_size in range(1, MAX_EP_SIZE + 1)
}
LAYER_VARIANTS = tuple(_EP_SIZES)
BACKWARD_VARIANTS = tuple(name for name in _EP_SIZES if not name.endswith(UNORDERED))


def is_gated(activation: str) -> bool:
    return not activation.endswith("_no_mul")


@dataclass(frozen=True, slots=True)
class Shape:
    """One rank's expert layer."""

    experts: int
    top_k: int
    hidden: int
    ffn: int
    dtype: str = "bf16"
    activation: str = "silu"

    def __post_init__(self) -> None:
        check_size("experts", self.experts, MAX_EXPERTS)
        check_size("top-k", self.top_k, MAX_EXPERTS)
        check_size("hidden", self.hidden, MAX_WIDTH)
        check_size("ffn", self.ffn, MAX_WIDTH)
        check_choice("dtype", self.dtype, dtypes())
        check_choice("activation", self.activation, ACTIVATIONS)
        check_top_k(self.top_k, self.experts)

    @property
    def op(self) -> str:
        return EXPERTS

    @property
    def variant(self) -> str:
        return ""

    @property
    def unordered(self) -> bool:
        """Whether the sum over a token's routes may take any order."""
        return self.variant.endswith(UNORDERED)

    @property
    def ep_size(self) -> int:
        """Among how many ranks the routes are shared."""
        return _EP_SIZES.get(self.variant, 1)

    def local_routes(self, tokens: int) -> int:
        """How many routes are expected to reach this rank's experts."""
        return -(-tokens * self.top_k // self.ep_size)

    def in_variant(self, ep_size: int = 1, unordered: bool = False) -> "Shape":
        """The layer of these sizes as one of `ep_size` ranks runs it, in order or not."""
        sizes = astuple(self)[:6]
        if ep_size > 1:
            variant = layer_variant(ep_size, unordered)
            return RankShape(*sizes, variant=variant)  # type: ignore[misc]
        return UnorderedShape(*sizes) if unordered else Shape(*sizes)

    @property
    def gated(self) -> bool:
        return is_gated(self.activation)

    @property
    def up_width(self) -> int:
        """Rows of one expert's up weights."""
        return self.ffn * (2 if self.gated else 1)

    @property
    def out_width(self) -> int:
        return self.hidden

    @property
    def expert_weights(self) -> int:
        """How many weights one expert has."""
        return self.hidden * (self.up_width + self.ffn)

    @property
    def weights(self) -> WeightFormat:
        return weight_format(self.dtype)

    @property
    def weight_itemsize(self) -> float:
        """The bytes of one weight."""
        return self.weights.itemsize

    def as_flags(self) -> str:
        """The command-line flags that name this layer."""
        return " ".join(f"--{k.replace('_', '-')} {value}" for k, value in asdict(self).items())

    def describe(self) -> str:
        sizes = f"E={self.experts} top-{self.top_k} H={self.hidden} F={self.ffn}"
        return f"{sizes} {self.dtype} {self.activation}"


@dataclass(frozen=True, slots=True)
class UnorderedShape(Shape):
    """A layer whose caller does not need results to repeat bit for bit. It has rows of its own."""

    variant: str = field(default=UNORDERED, init=False)

    @classmethod
    def like(cls, shape: Shape) -> "UnorderedShape":
        return cls(*astuple(shape)[:6])

    def ordered(self) -> Shape:
        return self.in_variant()

    def as_flags(self) -> str:
        return f"{self.ordered().as_flags()} --{UNORDERED}"

    def describe(self) -> str:
        return f"{self.ordered().describe()} {UNORDERED}"


@dataclass(frozen=True, slots=True)
class RankShape(Shape):
    """One of several expert-parallel ranks. It sees all T tokens, and serves some routes."""

    variant: str = "ep2"

    def __post_init__(self) -> None:
        Shape.__post_init__(self)
        if self.ep_size == 1:
            raise InputError(f"a rank's variant is like ep8, not {self.variant!r}")

    def as_flags(self) -> str:
        order = f" --{UNORDERED}" if self.unordered else ""
        return f"{self.in_variant().as_flags()} --ep {self.ep_size}{order}"

    def describe(self) -> str:
        return f"{self.in_variant().describe()} {self.variant}"


@dataclass(frozen=True, slots=True)
class BackwardShape(Shape):
    """A layer's backward pass. Its gradients always repeat, so it has no unordered variant."""

    op: str = field(default=EXPERTS_BACKWARD, init=False)
    variant: str = ""

    def __post_init__(self) -> None:
        Shape.__post_init__(self)
        check_choice(f"the dtype of {self.op}", self.dtype, ("bf16", "fp16"))
        if self.variant not in BACKWARD_VARIANTS:
            raise InputError(f"a variant of {self.op} is like ep8, not {self.variant!r}")

    @classmethod
    def like(cls, shape: Shape) -> "BackwardShape":
        return cls(*astuple(shape)[:6], variant=layer_variant(shape.ep_size))  # type: ignore[misc]

    def as_flags(self) -> str:
        return f"--op {self.op} {self.in_variant(self.ep_size).as_flags()}"

    def describe(self) -> str:
        return f"{self.op} {self.in_variant(self.ep_size).describe()}"


def rank_share(experts: int, top_k: int, ep_size: int) -> tuple[int, int]:
    """The top-k and the EP size under which a rank with this many experts is keyed.

    A key's top-k is at most its E. Where that cuts it, the EP size shrinks to keep the load.
    """
    kept = min(top_k, experts)
    return kept, max(round(ep_size * kept / top_k), 1)


@dataclass(frozen=True, slots=True)
class GemmShape(Shape):
    """One `grouped_mm` in the layer's terms: E is G, H is K, F is N, and T counts all the rows.

    It is a top-1 layer's up GEMM, with no gather and no gate. It has no activation either, and
    holds the default there because every key has one.
    """

    op: str = field(default=GROUPED_MM, init=False)
    variant: str = LAYOUTS[0]

    def __post_init__(self) -> None:
        check_size("G (experts)", self.experts, MAX_EXPERTS)
        check_size("N (ffn)", self.ffn, MAX_WIDTH)
        check_size("K (hidden)", self.hidden, MAX_WIDTH)
        check_choice(f"the dtype of {GROUPED_MM}", self.dtype, ("bf16", "fp16"))
        check_choice(f"the layout (variant) of {GROUPED_MM}", self.variant, LAYOUTS)
        if type(self.top_k) is not int or self.top_k != 1:
            raise InputError(f"the top-k of {GROUPED_MM} must be 1, not {self.top_k!r}")
        if self.activation != "silu":
            raise InputError(f"{GROUPED_MM} has no activation, so it takes no {self.activation}")

    @classmethod
    def of(
        cls, groups: int, n: int, k: int, dtype: str = "bf16", layout: str = LAYOUTS[0]
    ) -> "GemmShape":
        return cls(groups, 1, k, n, dtype, variant=layout.lower())

    @property
    def gated(self) -> bool:
        return False

    @property
    def out_width(self) -> int:
        return self.ffn

    @property
    def expert_weights(self) -> int:
        return self.hidden * self.ffn

    def as_flags(self) -> str:
        sizes = f"--experts {self.experts} --hidden {self.hidden} --ffn {self.ffn}"
        return f"--op {self.op} {sizes} --dtype {self.dtype} --layout {self.variant}"

    def describe(self) -> str:
        sizes = f"G={self.experts} N={self.ffn} K={self.hidden}"
        return f"{self.op} {sizes} {self.dtype} {self.variant}"
