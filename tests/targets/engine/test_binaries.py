import pytest

from moetune.targets.engine.binaries import share_across_token_counts

jit = pytest.importorskip("triton.runtime.jit")


def test_batch_sizes_share_a_binary_and_strides_keep_their_hints():
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    def kernel(EM, num_valid_tokens, stride):
        pass

    function = jit.JITFunction(kernel)
    share_across_token_counts(function)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    binder = jit.create_function_from_signature(function.signature, function.params, backend)
    assert binder(32, 16, 64)[1] == binder(36, 8, 64)[1] != binder(32, 16, 63)[1]
