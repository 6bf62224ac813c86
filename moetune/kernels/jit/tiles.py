"""The tile table, which a scheduler writes and a GEMM reads.

It is int32 [1 + row tiles, TILE_FIELDS]. An expert's row tiles form bands, and a band's tiles are
numbered column by column: streamed weights leave the L2 cache within microseconds, so tiles that
share some must start together. Each row tile has its expert, its band's first row, its expert's end
row, and a word that packs its place in the band, the band's number of row tiles, and their height.
"""

import triton
import triton.language as tl

TILE_FIELDS = tl.constexpr(4)
# Row 0 holds the number of row tiles, a counter from which programs claim tiles, whether they
# should take them in fixed turns instead (pace.py counts above that bit), and the number of rows.
CLAIMED = tl.constexpr(1)
FIXED = tl.constexpr(2)
USED = tl.constexpr(3)
MAX_BAND = tl.constexpr(16)  # row tiles; a wave of tiles is then about as tall as it is wide
PENDING_ROWS = tl.constexpr(32)  # rows that share a counter of progress.py


@triton.jit
def _write_bands(tiles, first, counts, starts, sizes, height, lead, programs, BINS: tl.constexpr):
    """For each expert, `counts` row tiles of one height, from number `first` on."""
    longest = tl.maximum(tl.cdiv(counts, tl.maximum(tl.cdiv(counts, MAX_BAND), 1)), 1)
    for index in range(tl.program_id(0) - lead, tl.max(counts, 0), programs):
        place = index % longest
        top = index - place
        band = tl.minimum(longest, counts - top)
        entry = tiles + (1 + first + index) * TILE_FIELDS
        used = index < counts
        tl.store(entry, tl.arange(0, BINS), mask=used)
        tl.store(entry + 1, starts + top * height, mask=used)
        tl.store(entry + 2, starts + sizes, mask=used)
        tl.store(entry + 3, place | band << 8 | height << 16, mask=used)


@triton.jit
def write_tiles(
    tiles, starts, sizes, block_m, granule, lead, programs,
    BINS: tl.constexpr, RAGGED: tl.constexpr = False,
):  # fmt: skip
    """Cut each expert's rows into as few tiles as block_m allows, as evenly as granule allows.

    They have one height, and the last takes what is left. If RAGGED, only as many have that height
    as need it, and the others are a granule shorter: 530 rows are 160 + 128 + 128 + 114.
    Programs share the work: that many, from number `lead` on.
    """
    counts = tl.cdiv(sizes, block_m)
    height = tl.cdiv(tl.cdiv(sizes, tl.maximum(counts, 1)), granule) * granule
    first = tl.cumsum(counts, 0) - counts
    if tl.program_id(0) == lead:
        tl.store(tiles, tl.sum(counts, 0))
        tl.store(tiles + CLAIMED, 0)
        tl.store(tiles + USED, tl.sum(sizes, 0))
        # If all tiles are equally tall, programs stay in step with no counter. With two or four to
        # an expert, fixed turns are then faster: tiles that share weights run on neighbouring
        # multiprocessors.
        paired = (sizes == counts * tl.max(height, 0)) & ((counts == 2) | (counts == 4))
        tl.store(tiles + FIXED, tl.min((paired | (sizes == 0)).to(tl.int32), 0))
    if RAGGED:
        short = (counts * height - sizes) // granule
        short = tl.where(short > 1, short, 0)  # a single one needs no band of its own
        counts -= short
        taken = counts * height
        _write_bands(
            tiles, first + counts, short, starts + taken, sizes - taken, height - granule,
            lead, programs, BINS,
        )  # fmt: skip
    _write_bands(tiles, first, counts, starts, sizes, height, lead, programs, BINS)


@triton.jit
def locate_with_row_tile(tiles, tile, tiles_m, span, TILES_N: tl.constexpr):
    """What `locate` gives, and then the number of the tile's row tile."""
    if span is None:
        first, across = 0, TILES_N
    else:
        first = tile // (tiles_m * span) * span
        tile, across = tile - first * tiles_m, tl.minimum(span, TILES_N - first)
    entry = tiles + (1 + tile // across) * TILE_FIELDS
    expert, start, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    packed = tl.load(entry + 3)
    place, band, height = packed & 255, packed >> 8 & 255, packed >> 16
    within = place * across + tile % across
    start += within % band * height
    row_tile = tile // across - place + within % band
    return expert, start, tl.minimum(start + height, end), first + within // band, row_tile


@triton.jit
def locate(tiles, tile, tiles_m, span, TILES_N: tl.constexpr):
    """A tile's expert, first row, end row and column tile.

    With a `span`, all experts' first `span` column tiles come first, then their next, and so on.
    """
    return locate_with_row_tile(tiles, tile, tiles_m, span, TILES_N)[:4]


@triton.jit
def zero_unused(c, used, rows, lane, N: tl.constexpr):
    """Zero the rows of c, [rows, N], that belong to no tile. All programs share the work."""
    for row in range(used + tl.program_id(0), rows, tl.num_programs(0)):
        for first in range(0, N, lane.shape[0]):
            tl.store(c + tl.cast(row, tl.int64) * N + first + lane, 0.0, mask=first + lane < N)


@triton.jit
def store_destinations(destinations, row, token, weight, live):
    """`destinations` is int32 [rows, 2]: each row's token, and the bits of its routing weight."""
    tl.store(destinations + 2 * row, token, live)
    tl.store(destinations + 2 * row + 1, weight.to(tl.float32).to(tl.int32, bitcast=True), live)


@triton.jit
def load_destinations(destinations, row, live):
    weight = tl.load(destinations + 2 * row + 1, live).to(tl.float32, bitcast=True)
    return tl.load(destinations + 2 * row, live), weight
