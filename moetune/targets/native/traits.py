"""All of a shape that decides which kernels a config runs. Many layers have the same."""

from typing import NamedTuple

from moetune.spec import Shape
from moetune.weights import WeightFormat

_LONGEST_STEP = 256  # of a Hopper kernel along K


class Traits(NamedTuple):
    op: str
    weights: WeightFormat
    gated: bool
    hidden_rest: int  # what whole steps leave of H
    ffn_rest: int

    @classmethod
    def of(cls, shape: Shape) -> "Traits":
        rests = shape.hidden % _LONGEST_STEP, shape.ffn % _LONGEST_STEP
        return cls(shape.op, shape.weights, shape.gated, *rests)

    def in_whole_steps(self, step: int) -> bool:
        """Whether a step of this length divides both H and F."""
        return self.hidden_rest % step == 0 and self.ffn_rest % step == 0
