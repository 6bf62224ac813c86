"""The flags with which a server spreads a model over GPUs."""

from dataclasses import dataclass
from typing import NamedTuple

from moetune.errors import InputError
from moetune.spec import MAX_EXPERTS, check_size


class Split(NamedTuple):
    """The experts are dealt to `ep` groups of ranks, and each is cut among a group's `tp`."""

    ep: int
    tp: int


@dataclass(frozen=True, slots=True)
class Deployment:
    """As the user gave it. What it does to the experts is for a target's `Sharding` to say."""

    tp: int = 1
    ep: int = 1
    fuse_shared: bool | None = None  # None leaves it to the target
    dp: int = 1
    expert_parallel: bool = False  # over as many ranks as the server can use for it
    moe_dp: int = 1  # copies of the expert layer among the `tp` ranks
    redundant_experts: int = 0  # copies of busy experts, which balance the load

    def __post_init__(self) -> None:
        sizes = {"--tp": self.tp, "--ep": self.ep, "--dp": self.dp, "--moe-dp-size": self.moe_dp}
        for flag, size in sizes.items():
            check_size(flag, size, MAX_EXPERTS)
        if self.redundant_experts:
            check_size("--redundant-experts", self.redundant_experts, MAX_EXPERTS)

    def split_over(self, ranks: int) -> Split:
        """For one copy of the layer on this many ranks. A larger `ep` implies more of them."""
        if max(ranks, self.ep) % min(ranks, self.ep):
            raise InputError(f"--ep {self.ep} does not divide the {ranks} ranks of the layer")
        ep = ranks if self.expert_parallel else self.ep
        return Split(ep, max(ranks // ep, 1))
