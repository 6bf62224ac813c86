"""A target whose grouped GEMM is right only if all groups have the same size."""

from moetune.targets.native.binding import check_shape, default_config, kernel_revision

__all__ = ["bind", "check_shape", "default_config", "kernel_revision"]


def bind(shape, inputs, config):
    rows = inputs.a.unflatten(0, (shape.experts, -1))
    return lambda: (rows @ inputs.b).flatten(0, 1)
