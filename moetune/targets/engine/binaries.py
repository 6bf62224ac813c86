"""Fewer compilations of an engine's kernel, with the same code in each."""

from typing import Any

_BATCH_SIZES = ("EM", "num_valid_tokens")


def share_across_token_counts(kernel: Any) -> None:
    """Stop Triton from compiling again when a batch's size is or is not a multiple of 16.

    The kernel only compares row numbers with these two arguments, so the compiler has no use for
    that hint: its PTX is the same with and without. Call this before the kernel's first launch.
    """
    for parameter in getattr(kernel, "params", ()):  # an interpreted kernel has none
        if parameter.name in _BATCH_SIZES:
            parameter.do_not_specialize_on_alignment = True
