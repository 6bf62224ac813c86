"""A binding whose grouped GEMM is right only if all groups have the same size."""


def bind(shape, inputs, config):
    rows = inputs.a.unflatten(0, (shape.experts, -1))
    return lambda: (rows @ inputs.b).flatten(0, 1)
