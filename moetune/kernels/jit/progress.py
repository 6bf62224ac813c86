"""Lets a down GEMM fill the places that its up GEMM leaves, and take the rows that are whole.

`pending` has a counter for each block of sorted rows: its rows times the parts in which the up GEMM
stores each. A down GEMM starts only once every program of the up GEMM has, so what it waits for is
always under way.

In block FP8 a report stalls the tensor cores. So only the early rows are counted: about as many as
the down GEMM can take before the up GEMM ends. A block's scales are whole cache lines, so none is
cached before it is written.
"""

from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moetune.kernels.jit.tiles import PENDING_ROWS
from moetune.kernels.triton_api import gl, gluon, sync_warps

_SPIN = gl.constexpr(
    "{ .reg .pred p; again: ld.acquire.gpu.global.b32 $0, [$1]; setp.ne.b32 p, $0, 0; "
    "@p nanosleep.u32 100; @p bra again; }"
)


@gluon.jit
def _blocks(start):
    """Enough for any tile."""
    lane = gl.arange(0, 8, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    return start // PENDING_ROWS + lane


@gluon.jit
def report_rows(pending, start, end):
    """One part of these rows is stored. The warps that stored it must have met since."""
    block = _blocks(start)
    first = block * PENDING_ROWS
    rows = gl.minimum(end, first + PENDING_ROWS) - gl.maximum(start, first)
    gl.atomic_add(pending + block, -rows, mask=rows > 0, sem="release")


@gluon.jit
def await_rows(pending, start, end):
    """The warps must meet before they read the rows."""
    counters = pending + gl.minimum(_blocks(start), (end - 1) // PENDING_ROWS)
    gl.inline_asm_elementwise(_SPIN, "=r,l", [counters.to(gl.int64)], gl.int32, False, 1)


@gluon.jit
def show_to_copy_engine():
    """What this thread has seen of other programs' stores, tensor copies now see too."""
    gl.inline_asm_elementwise("fence.proxy.async.global;", "=r", [], gl.int32, False, 1)


@gluon.jit
def early_progress(pending, rows):
    """The counters, and the number of early rows: more of a small batch, whose waves are few."""
    early = rows // 8 + gl.minimum(rows // 4, 1024)
    return pending, gl.cdiv(early, PENDING_ROWS) * PENDING_ROWS


@gluon.jit
def report_early_rows(progress, start, end):
    """As `report_rows`, straight after the stores."""
    pending, early = progress
    if start < early:
        sync_warps()
        report_rows(pending, start, end)


@gluon.jit
def await_early_rows(progress, start, end):
    """Until tensor copies can read these rows. Later rows wait for the whole up GEMM."""
    pending, early = progress
    if end <= early:
        await_rows(pending, start, end)
        sync_warps()
        show_to_copy_engine()
    else:
        gdc_wait()


@gluon.jit
def start_early():
    """In place of `await_inputs`. The up GEMM has awaited all inputs but the rows."""
    gdc_launch_dependents()


@gluon.jit
def end_last():
    """The next kernel awaits only this one, which so must not end before the up GEMM."""
    if gl.program_id(0) == gl.num_programs(0) - 1:
        gdc_wait()
