"""Hints to the L2 cache of NVIDIA GPUs, through which the weights stream in microseconds.

Lines marked evict-last survive that stream, in the share that the driver sets aside for them.
"""

import triton
import triton.language as tl

from moetune.kernels.jit.common import await_inputs

LINE_BYTES = tl.constexpr(128)
_LINES_PER_STEP = tl.constexpr(256)


@triton.jit
def _each(INSTRUCTION: tl.constexpr, addresses, live):
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p " + INSTRUCTION + "; }", "=r,l,r",
        [addresses.to(tl.int64), live.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def prefetch(pointers, live):
    _each("prefetch.global.L2 [$1]", pointers, live)


@triton.jit
def discard(pointers, live):
    """Drop whole lines without writing them to memory. Their values become undefined."""
    _each("discard.global.L2 [$1], 128", pointers, live)


@triton.jit
def set_pinned(base, lines, PINNED: tl.constexpr):
    """Bring the first lines of a tensor in to stay, or let them go. All programs share the work."""
    step = tl.num_programs(0).to(tl.int64) * _LINES_PER_STEP
    for first in range(tl.program_id(0).to(tl.int64) * _LINES_PER_STEP, lines, step):
        line = first + tl.arange(0, _LINES_PER_STEP)
        addresses = (base.to(tl.int64) // LINE_BYTES + line) * LINE_BYTES
        if PINNED:
            _each("prefetch.global.L2::evict_last [$1]", addresses, line < lines)
        else:
            _each("applypriority.global.L2::evict_normal [$1], 128", addresses, line < lines)


@triton.jit(do_not_specialize=["lines"])
def unpin(base, lines, PDL: tl.constexpr):
    await_inputs(PDL)
    set_pinned(base, lines, False)
