"""Small seeded layers, on the GPU if there is one and else on the CPU for the interpreter."""

from dataclasses import dataclass

import torch

import moetune
from moetune.db.store import Store
from moetune.formats.tables import write_table
from moetune.kernels import checks
from moetune.ops import reference
from moetune.spec import Entry, Key, Origin, Shape
from moetune.table import Table
from moetune.targets import get_target
from moetune.targets.native.config import GemmConfig, LayerConfig, SchedConfig

PLACE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPE = Shape(4, 2, 64, 32, "fp16")


def config(stages=2, block_m=16, block_n=32, block_k=32):
    """A config that the default rule never gives."""
    gemm = GemmConfig(block_m, block_n, block_k, stages, 4)
    return LayerConfig(SchedConfig(64, 128), gemm, gemm).flat()


def entry(tokens, stored, shape=SHAPE, toolchain=None, **qualifiers):
    key = Key.of(checks.current_device().name, shape, tokens, **qualifiers)
    toolchain = toolchain or get_target(key.target).toolchain()
    return Entry(key, stored, Origin.MEASURED, 50.0, toolchain=toolchain, created_at=1.0)


def write(path, *entries):
    if path.suffix == ".db":
        with Store(path) as store:
            store.offer(entries, force=True)
    else:
        write_table(Table(entries), path, path.suffix[1:])
    return path


@dataclass
class Layer:
    hidden: torch.Tensor
    gating: torch.Tensor
    w_up: torch.Tensor
    w_down: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor

    @classmethod
    def random(cls, tokens=8, shape=SHAPE, dtype=torch.float16, seed=0):
        generator = torch.Generator(PLACE).manual_seed(seed)

        def normal(*size, scale=1.0):
            return torch.randn(size, generator=generator, device=PLACE, dtype=dtype) * scale

        w_up = normal(shape.experts, shape.up_width, shape.hidden, scale=shape.hidden**-0.5)
        w_down = normal(shape.experts, shape.hidden, shape.ffn, scale=shape.ffn**-0.5)
        gating = normal(tokens, shape.experts)
        weights, ids = reference.fused_topk(gating, shape.top_k)
        return cls(normal(tokens, shape.hidden), gating, w_up, w_down, weights, ids.contiguous())

    @property
    def args(self):
        return self.hidden, self.w_up, self.w_down, self.weights, self.ids

    def explain(self):
        return moetune.explain(self.w_down, self.ids.shape[1], len(self.hidden))

    def assert_right(self, out, **options):
        with torch.no_grad():
            error = reference.output_error(out, reference.fused_experts(*self.args, **options))
        assert out.dtype == self.hidden.dtype
        assert error < checks.FORMATS[out.dtype].tolerance
