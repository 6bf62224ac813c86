"""Keeps the programs of a Hopper up GEMM at the same place in K.

Each token is gathered by top-k tiles, and stays in the L2 cache for microseconds. Programs that are
in step find each other's tokens there; left alone they drift apart, and each reads its own copy.

The counter is the tile table's FIXED word, above that flag's bit. It is only a hint: a program that
has waited long goes on, so it does not matter whether all of them are running.
"""

from moetune.kernels.jit.tiles import FIXED
from moetune.kernels.triton_api import gl, gluon

MARK_STEPS = gl.constexpr(2)  # between two marks; both 1 and 4 were slower on an H100
_MARK = gl.constexpr(2)
_ENDED = gl.constexpr(2**30)
_LOOKS = 16

# The first of the producer's 128 threads does this. The others meet it at their next barrier.
_ONE_THREAD = "mov.u32 $0, %tid.x; and.b32 $0, $0, 127; setp.eq.b32 p, $0, 0;"
_KEEP = gl.constexpr(f"""{{
    .reg .pred p; .reg .b32 looks;
    {_ONE_THREAD} @!p bra done;
    red.relaxed.gpu.global.add.s32 [$1], {_MARK.value};
    mov.b32 looks, {_LOOKS};
    again: ld.relaxed.gpu.global.b32 $0, [$1];
    sub.s32 looks, looks, 1; setp.gt.s32 p, looks, 0; setp.lt.and.s32 p, $0, $2, p;
    @p bra again;
    done:
}}""")
_END = gl.constexpr(
    f"{{ .reg .pred p; {_ONE_THREAD} @p red.relaxed.gpu.global.or.b32 [$1], {_ENDED.value}; }}"
)


@gluon.jit
def keep_pace(tiles, marks, programs):
    """Count this program's mark, and wait until the programs have `marks` each, on average."""
    operands = [(tiles + FIXED).to(gl.int64), marks * programs * _MARK]
    gl.inline_asm_elementwise(_KEEP, "=&r,l,r", operands, gl.int32, False, 1)


@gluon.jit
def end_pace(tiles):
    """This program has no more tiles, so nobody waits from now on."""
    gl.inline_asm_elementwise(_END, "=&r,l", [(tiles + FIXED).to(gl.int64)], gl.int32, False, 1)
