"""How the Hopper GEMM for 4-bit weights fills its ring, and loads its scales.

A ring is (head, tail, weights, full): each stage's rows in blocks of 64 columns, the two halves of
its weights as words, and the barrier that says that they have arrived.

A program takes a run of column tiles from `first_n` on, and numbers its steps on from one tile to
the next. SIZES is K, the length of a step, the tiles of a run, the rows of an expert's weights, and
whether steps go from the middle of K outward. Either way, the last in K is taken last. OUTPUT is as
in epilogue.py.
"""

from moetune.kernels.jit.fragments import BLOCK, SECTION, load_groups
from moetune.kernels.triton_api import arrive_after_loads, async_load, gl, gluon, mbarrier, tma_load

HALF = gl.constexpr(64)  # of a tile's weight rows: its gate rows, or its up rows


@gluon.jit
def first_row(tile_n, half, OUTPUT: gl.constexpr):
    """Of one half of a tile, in its expert's matrix."""
    return tile_n * HALF + half * OUTPUT[0] if OUTPUT[2] else (2 * tile_n + half) * HALF


@gluon.jit
def _place(first_n, number, SIZES: gl.constexpr):
    """A step's column tile, and its first k."""
    STEPS: gl.constexpr = (SIZES[0] - 1) // SIZES[1] + 1
    step = number
    if SIZES[2] > 1:
        first_n, step = first_n + number // STEPS, number % STEPS
    if SIZES[4]:
        left = STEPS - 1 - step
        step = gl.where(left % 2 == 0, STEPS - 1 - left // 2, left // 2)
    return first_n, step * SIZES[1]


@gluon.jit
def load_weights(ring, stage, matrix, first_n, number, SIZES: gl.constexpr, OUTPUT: gl.constexpr):
    """`matrix` is the descriptor of all experts' words, and this expert's first row in it."""
    weights, ready = ring[2], ring[3].index(stage)
    tile_n, first_k = _place(first_n, number, SIZES)
    mbarrier.expect(ready, 2 * matrix[0].block_type.nbytes)
    for half in gl.static_range(2):
        row = first_row(tile_n, half, OUTPUT)
        if not OUTPUT[2] and OUTPUT[0] % (2 * HALF) != 0:
            # A half that lies past the matrix reads the other again, which costs no memory time.
            row = gl.where(row < OUTPUT[0], row, row - HALF)
        tma_load(matrix[0], [matrix[1] + row, first_k // 8], ready, weights.index(2 * stage + half))


@gluon.jit
def load_rows(ring, stage, pointers, number, SIZES: gl.constexpr):
    """`pointers` is what `row_pointers` gave for the head, and for any tail."""
    K: gl.constexpr = SIZES[0]
    BLOCKS: gl.constexpr = SIZES[1] // BLOCK
    _, first_k = _place(0, number, SIZES)
    for block in gl.static_range(BLOCKS):
        k = first_k + block * BLOCK
        if K % SIZES[1] != 0:  # a block past the end is not multiplied, so any other will do
            k = gl.minimum(k // BLOCK, (K - 1) // BLOCK) * BLOCK
        for part in gl.static_range(len(pointers)):
            rows, live = pointers[part]
            if K % BLOCK != 0:
                within = gl.arange(0, BLOCK, gl.SliceLayout(0, rows.type.layout))[None, :]
                live = live & (k + within < K)
            async_load(ring[part].index(BLOCKS * stage + block), rows + k, live)
    arrive_after_loads(ring[3].index(stage), increment_count=False)


@gluon.jit
def step_groups(
    scaling, first_n, number, GROUP: gl.constexpr, SIZES: gl.constexpr, OUTPUT: gl.constexpr
):
    """A step's scales and zero points, for each half of each section."""
    RAGGED_N: gl.constexpr = OUTPUT[0] % (HALF if OUTPUT[2] else 2 * HALF) != 0
    tile_n, first_k = _place(first_n, number, SIZES)
    groups = ()
    for section in gl.static_range(SIZES[1] // SECTION):
        for half in gl.static_range(2):
            own = load_groups(
                scaling, first_row(tile_n, half, OUTPUT), first_k + section * SECTION,
                SIZES[3], SIZES[0], GROUP, RAGGED_N, SIZES[0] % SIZES[1] != 0,
            )  # fmt: skip
            groups = groups + (own,)  # noqa: RUF005 (Triton has no starred expressions)
    return groups
