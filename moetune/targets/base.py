"""What moetune must know of somebody's kernel in order to tune it and to serve its configs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol

from moetune.errors import IllegalConfigError, InputError
from moetune.ops import find_shape
from moetune.spec import EXPERTS, Config, Device, Entry, Shape, Toolchain
from moetune.spec.versions import installed_triton
from moetune.targets.sharding import Sharding
from moetune.targets.table_files import TableFiles

if TYPE_CHECKING:
    from torch import Tensor

    from moetune.targets.tiles import TileFeatures

# A whole table's rows are held against a few toolchains, which cost more to build than to find.
_shared_toolchain = lru_cache(maxsize=256)(Toolchain)


class Binding(Protocol):
    """The module that runs a target's kernel. Only a measuring process imports it.

    The import may load torch, but must not start CUDA. Where only the loaded kernel can tell, the
    module may also define `check_shape(shape)`, which raises InputError, and
    `default_config(shape, tokens)`, the config that it would use on this GPU if left alone.
    """

    def bind(self, shape: Shape, inputs: Any, config: Config) -> Callable[[], "Tensor"]:
        """A call that runs the op on its `inputs` and returns the result.

        It must capture into a CUDA graph. The Triton kernels that it launches are found by a dry
        run, and compiled on all cores.
        """


class Target(ABC):
    """A kernel's rules. They need no GPU, and importing them must not import torch."""

    name: str  # the `target` of keys and commands, in lower case
    binding: str  # the name of its `Binding` module
    # The variants of each op that the kernel computes. The ordinary layer's is "".
    ops: Mapping[str, tuple[str, ...]] = {EXPERTS: ("",)}
    dtypes: tuple[str, ...] = ("bf16", "fp16")
    takes_padding_ids: bool = True  # whether the kernel skips a slot whose expert id is -1
    budget_s: float = 55.0  # of a run that is given no limit
    tile_features: "TileFeatures | None" = None  # lets the cost model rank its configs
    table_files: TableFiles | None = None  # if the kernel reads its configs from files of its own
    sharding: Sharding = Sharding()  # how `--model` with `--tp` and `--ep` becomes a rank's layer

    @property
    def title(self) -> str:
        """The name in a sentence."""
        return self.name

    @abstractmethod
    def default_config(self, device: Device, shape: Shape, tokens: int) -> Config:
        """The config for an untuned problem. The device can always run it."""

    @abstractmethod
    def check_config(self, config: Config, device: Device, shape: Shape) -> None:
        """Raise IllegalConfigError if the config is malformed, unsafe or beyond the device."""

    @abstractmethod
    def search_space(
        self, device: Device, shape: Shape, tokens: int
    ) -> Mapping[str, Sequence[Config]]:
        """The legal choices for each part of a config. Most targets have one part.

        Parts have disjoint fields, and a choice gives every field of its part. They are searched
        one at a time: `config | choice` is a whole legal config for any whole legal `config`.
        """

    @abstractmethod
    def revision(self, shape: Shape | None = None, config: Config | None = None) -> str | None:
        """A short text that changes when the kernels do. None if they are not installed here.

        Given a problem and a config, it may cover only the kernels that these run.
        """

    def check_installed(self) -> None:  # noqa: B027 (most targets need nothing else)
        """Raise InputError if this machine lacks software that the binding needs."""

    def check_op(self, op: str, variant: str | None = None) -> None:
        """Raise InputError if the kernel does not compute this op, or this variant of it."""
        if op not in self.ops:
            raise InputError(f"the {self.name} target has no kernel for {op}")
        if variant is not None and variant not in self.ops[op]:
            raise InputError(f"the {self.name} target has no {variant} variant of {op}")

    def check_shape(self, shape: Shape) -> None:
        """Raise InputError, naming the cause, if the kernel cannot run this problem."""
        self.check_op(shape.op, shape.variant)
        if shape.dtype not in self.dtypes:
            known = ", ".join(self.dtypes)
            raise InputError(f"the {self.name} target takes {known}, not {shape.dtype}")

    def brief(self, shape: Shape, config: Config) -> Config:
        """The config as it is stored and sent: without the fields that are at their defaults.

        An older release can then run any config that uses none of the newer fields.
        """
        return config

    def complete(self, shape: Shape, config: Config) -> Config:
        """The inverse of `brief`: a legal config with every field that a search choice has."""
        return config

    def config_fields(self, device: Device, shape: Shape) -> Collection[str]:
        """The fields that a config may have, spelled as the kernel takes them."""
        return tuple(self.complete(shape, self.default_config(device, shape, 1)))

    def why_illegal(self, config: Config, device: Device, shape: Shape) -> str | None:
        """The message of `check_config`, if it refuses."""
        try:
            self.check_config(config, device, shape)
        except IllegalConfigError as error:
            return str(error)
        return None

    def toolchain(self) -> Toolchain:
        """What this installation would run the target with, as far as is known with no GPU."""
        return _shared_toolchain(installed_triton(), None, None, self.revision())

    def why_stale(self, entry: Entry, toolchain: Toolchain | None = None) -> list[str]:
        """What has changed since a row was measured. The default toolchain is the installed one."""
        now = toolchain or self.toolchain()
        # Of the kernels that are installed here it is known which ones the row runs.
        if now.kernel_revision == self.revision() != entry.toolchain.kernel_revision:
            revision = self.revision(find_shape(entry.key), entry.config)
            now = _shared_toolchain(now.triton, now.torch, now.driver, revision)
        return entry.toolchain.differences(now)
