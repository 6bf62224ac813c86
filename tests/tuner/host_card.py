"""A card for real kernels in Triton's interpreter. Every config takes the same time."""

from dataclasses import replace

from moetune.kernels.checks import INTERPRETER
from tests.tuner import fake_gpu


class Card(fake_gpu.Card):
    device = replace(INTERPRETER, l2_bytes=1)

    def time_us(self, graphs):
        return [100.0] * len(graphs)
