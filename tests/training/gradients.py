"""A layer's gradients from the kernels, and from autograd on the plain-torch reference."""

from dataclasses import replace

from moetune.kernels import checks
from moetune.kernels.call import checked_call
from moetune.kernels.projection import Extras
from moetune.kernels.training.backward import Gradients, backward, new_gradient
from moetune.kernels.training.forward import forward
from moetune.ops import reference
from moetune.targets.native.backward_config import ActivationGemmConfig, BackwardConfig, OuterConfig
from tests.kernels.cases import gemm_config, layer_config

OUTERS = {
    "portable": OuterConfig(64, 64, 32, 2, 4),
    "wide": OuterConfig(128, 256, 64, 4, 8, specialized=1),
    "wide-short": OuterConfig(128, 256, 32, 8, 8, specialized=1),
    "square": OuterConfig(128, 128, 64, 6, 8, specialized=1),
    "square-short": OuterConfig(128, 128, 32, 8, 8, specialized=1),
}


def backward_config(gemm="tma", outer="portable", fuse=0, **changes):
    dx = replace(gemm_config(gemm), **changes)
    dact = ActivationGemmConfig(**vars(replace(dx, overlap=0)), fuse=fuse)
    return BackwardConfig(dact, dx, OUTERS[outer], OUTERS[outer]).flat()


def from_kernels(inputs, grad, biases=(None, None), configs=None, wanted=range(6), **options):
    """The result, then the gradients of the first four inputs and of the biases."""
    forward_config, config = configs or (layer_config("tma"), backward_config())
    up_extras = Extras(bias=biases[0], interleaved=options.pop("interleaved", False))
    call = checked_call(*inputs, up_extras=up_extras, down_extras=Extras(bias=biases[1]), **options)
    out, z = forward(call, forward_config)
    into = [
        new_gradient(x) if x is not None and index in wanted else None
        for index, x in enumerate([*inputs[:4], *biases])
    ]
    backward(call, grad, z, Gradients(*into), config)
    return [out, *into]


def from_reference(inputs, grad, biases=(None, None), **options):
    leaves = [
        x if x is None else x.detach().float().requires_grad_() for x in (*inputs[:4], *biases)
    ]
    out = reference.fused_experts(
        *leaves[:4], inputs[4], up_bias=leaves[4], down_bias=leaves[5], **options
    )
    out.backward(grad.float())
    return [out.detach(), *(x if x is None else x.grad for x in leaves)]


def assert_gradient(found, expected, dtype=None):
    """Token by token or expert by expert. Where nothing flows, it must be exactly zero."""
    assert found.shape == expected.shape
    found, expected = found.flatten(1), expected.flatten(1)
    assert not found[~expected.any(1)].any()
    if expected.shape[1] < 16:  # so few values may all be small by chance
        assert not found[expected == 0].any()
        found, expected = found.flatten(), expected.flatten()
    error = reference.output_error(found, expected)
    assert error < checks.FORMATS[dtype or found.dtype].tolerance


def assert_gradients(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one is None) == (other is None)
        if one is not None:
            assert_gradient(one, other, found[0].dtype)
