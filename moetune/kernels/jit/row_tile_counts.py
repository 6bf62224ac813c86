"""How the merged kernel's tiles wait for each other.

Each row tile counts its up tiles that are stored, and then its down tiles that have read them. The
count lies in the tile table, above the bits of the row tile's expert.
"""

from moetune.kernels.jit.tiles import TILE_FIELDS
from moetune.kernels.triton_api import gl, gluon
from moetune.spec import MAX_EXPERTS

ONE_TILE = gl.constexpr(MAX_EXPERTS)
_SPIN = gl.constexpr(
    "{ .reg .pred p; again: ld.acquire.gpu.global.b32 $0, [$1]; setp.lt.s32 p, $0, $2; "
    "@p nanosleep.u32 100; @p bra again; }"
)


@gluon.jit
def _counter(tiles, row_tile):
    return tiles + (1 + row_tile) * TILE_FIELDS


@gluon.jit
def _count_tile(tiles, row_tile, SEM: gl.constexpr):
    """The count before, in the first thread alone. To share it, all would have to wait at once."""
    lane = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    ones = gl.zeros_like(lane) + ONE_TILE
    before = gl.atomic_add(_counter(tiles, row_tile) + lane, ones, mask=lane == 0, sem=SEM)
    return gl.where(lane == 0, before, 0)


@gluon.jit
def report_stored(tiles, row_tile):
    """An up tile is stored. The warps that stored it must have met since."""
    _count_tile(tiles, row_tile, "release")


@gluon.jit
def await_stored(tiles, row_tile, UPS: gl.constexpr):
    operands = [_counter(tiles, row_tile).to(gl.int64), gl.to_tensor(UPS * ONE_TILE)]
    gl.inline_asm_elementwise(_SPIN, "=&r,l,r", operands, gl.int32, False, 1)


@gluon.jit
def report_read(tiles, row_tile):
    """A down tile has read its rows. Gives what `was_last` needs, which takes a while to arrive."""
    return _count_tile(tiles, row_tile, "relaxed")


@gluon.jit
def was_last(report, UPS: gl.constexpr, DOWNS: gl.constexpr):
    return gl.max(report, 0) // ONE_TILE == UPS + DOWNS - 1
