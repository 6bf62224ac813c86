"""The tile table, which a scheduler writes and a GEMM reads.

It is int32 [1 + row tiles, TILE_FIELDS]. An expert's row tiles form bands, and a band's tiles are
numbered column by column: streamed weights leave the L2 cache within microseconds, so tiles that
share some must start together. Each row tile has its expert, its band's first row, its expert's end
row, and a word that packs its place in the band, the band's number of row tiles, and their height.
"""

import triton
import triton.language as tl

TILE_FIELDS = tl.constexpr(4)
# Row 0 holds the number of row tiles, a counter from which programs claim tiles, and whether they
# should take them in fixed turns instead.
CLAIMED = tl.constexpr(1)
FIXED = tl.constexpr(2)
MAX_BAND = tl.constexpr(16)  # row tiles; a wave of tiles is then about as tall as it is wide


@triton.jit
def write_tiles(tiles, starts, sizes, block_m, granule, BINS: tl.constexpr):
    """Cut each expert's rows into as few tiles as block_m allows, as evenly as granule allows."""
    counts = tl.cdiv(sizes, block_m)
    height = tl.cdiv(tl.cdiv(sizes, tl.maximum(counts, 1)), granule) * granule
    first = tl.cumsum(counts, 0) - counts
    if tl.program_id(0) == 0:
        tl.store(tiles, tl.sum(counts, 0))
        tl.store(tiles + CLAIMED, 0)
        # Full tiles keep pace by themselves. In bands of two or four, fixed turns then keep each
        # pair that shares weights on neighbouring multiprocessors, which is faster.
        uneven = (sizes != 0) & (sizes != 2 * block_m) & (sizes != 4 * block_m)
        tl.store(tiles + FIXED, 1 - tl.max(uneven.to(tl.int32), 0))
    for index in range(tl.program_id(0), tl.max(counts, 0), tl.num_programs(0)):
        band = tl.maximum(tl.cdiv(counts, tl.maximum(tl.cdiv(counts, MAX_BAND), 1)), 1)
        place = index % band
        top = index - place
        band = tl.minimum(band, counts - top)
        entry = tiles + (1 + first + index) * TILE_FIELDS
        used = index < counts
        tl.store(entry, tl.arange(0, BINS), mask=used)
        tl.store(entry + 1, starts + top * height, mask=used)
        tl.store(entry + 2, starts + sizes, mask=used)
        tl.store(entry + 3, place | band << 8 | height << 16, mask=used)


@triton.jit
def locate(tiles, tile, TILES_N: tl.constexpr):
    """A tile's expert, first row, end row and column tile."""
    entry = tiles + (1 + tile // TILES_N) * TILE_FIELDS
    expert, start, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    packed = tl.load(entry + 3)
    place, band, height = packed & 255, packed >> 8 & 255, packed >> 16
    within = place * TILES_N + tile % TILES_N
    start += within % band * height
    return expert, start, tl.minimum(start + height, end), within // band
