"""Dot products of 4-bit weights with one token, on the tensor cores.

A run is 32 neighbouring weights: four words, which one thread loads. Tensors here are
[slots, 8 rows, runs], with a warp's lanes across the rows and four runs.

The matrix instruction would add up those four threads' products, though each has its own scale. So
a thread's values of x get a column of the right operand to themselves: the one whose sums return to
that thread. Only the lanes that supply that column load x; in the others it is zero.
"""

from moetune.kernels.jit.packed import SYMMETRIC_ZERO, scale_values
from moetune.kernels.triton_api import gl, gluon

RUN = gl.constexpr(32)
ROWS = gl.constexpr(8)
_WORD = gl.constexpr(8)  # weights
# An FP4 code that is only moved into a bf16 is 2^126 times too small. x makes up for most of that.
_LIFT_BITS = gl.constexpr("0x67806780")  # 2^80, twice
_SHORTFALL = gl.constexpr(2.0**46)


@gluon.constexpr_function
def _run_layout(slots, warps):
    """A slice of the layout in which a run's words are loaded. Warps go across slots first."""
    across = min(slots, warps)
    by_warp = [across, 1, warps // across, 1]
    return gl.SliceLayout(3, gl.BlockedLayout([1, 1, 1, 4], [1, 8, 4, 1], by_warp, [3, 2, 1, 0]))


@gluon.jit
def indices(SLOTS: gl.constexpr, RUNS: gl.constexpr):
    """Each element's slot, row and run."""
    layout: gl.constexpr = _run_layout(SLOTS, gl.num_warps())
    slot = gl.arange(0, SLOTS, gl.SliceLayout(1, gl.SliceLayout(2, layout)))
    row = gl.arange(0, ROWS, gl.SliceLayout(0, gl.SliceLayout(2, layout)))
    run = gl.arange(0, RUNS, gl.SliceLayout(0, gl.SliceLayout(1, layout)))
    return slot[:, None][:, :, None], row[None, :][:, :, None], run[None, :][:, None, :]


@gluon.jit
def _load_four(pointers, live):
    """Four neighbouring words, as a tensor each."""
    pointers, live = gl.broadcast(pointers, live)
    layout: gl.constexpr = pointers.type.layout
    by_word: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, layout.parent)))
    word = gl.arange(0, 4, by_word)[None, :][:, None, :][:, :, None, :]
    words = gl.load(pointers[:, :, :, None] + word, live[:, :, :, None], 0)
    even, odd = words.reshape(words.shape[0], ROWS, words.shape[2], 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return (
        gl.convert_layout(first, layout, True), gl.convert_layout(second, layout, True),
        gl.convert_layout(third, layout, True), gl.convert_layout(fourth, layout, True),
    )  # fmt: skip


@gluon.constexpr_function
def _pairing(code):
    """PTX that puts values i and i + 4 of eight side by side, as a word's codes are widened."""
    lift = f"mov.b32 lift, {_LIFT_BITS.value}; " + "".join(
        f"mul.rn.bf16x2 ${i}, ${i}, lift; " for i in range(4)
    )
    return (
        "{ .reg .b32 a, b, c, d, lift; prmt.b32 a, $4, $6, 0x5410; prmt.b32 b, $4, $6, 0x7632; "
        "prmt.b32 c, $5, $7, 0x5410; prmt.b32 d, $5, $7, 0x7632; "
        "mov.b32 $0, a; mov.b32 $1, b; mov.b32 $2, c; mov.b32 $3, d; "
        f"{'' if code == 'int4' else lift}}}"
    )


@gluon.jit
def _load_x(x_rows, live, row, run, CODE: gl.constexpr):
    """For each word of a run, four pairs of x. `x_rows` points at pairs."""
    supplies = live & (row == 2 * (run % 4))
    pairs = ()
    for word in gl.static_range(RUN // _WORD):
        stored = _load_four(x_rows + (RUN * run + _WORD * word) // 2, supplies)
        own = gl.inline_asm_elementwise(
            _pairing(CODE), "=r,=r,=r,=r,r,r,r,r", stored, (gl.int32,) * 4, True, 1
        )
        pairs = pairs + (own,)  # noqa: RUF005 (Triton has no starred expressions)
    return pairs


@gluon.constexpr_function
def _unit_bits(dtype):
    """A pair of the floats whose last bit counts one: 128 in bf16, and 1024 in fp16."""
    return 0x43004300 if dtype.is_bf16() else 0x64006400


@gluon.constexpr_function
def _word_products(code, dtype):
    """PTX that adds a word's products to the sums $0 to $3, of which $0 and $2 are wanted.

    Its inputs are those sums, two rows' words ($8, $9) and zero points ($10, $11), and pairs of x.
    """
    kind = "bf16" if dtype.is_bf16() else "f16"

    def widened(into, half, index):
        word, zero = f"${8 + half}", f"${10 + half}"
        if code == "int4":
            return (
                f"shr.b32 {into}, {word}, {4 * index}; "
                f"lop3.b32 {into}, {into}, 0x000f000f, {_unit_bits(dtype)}, 0xea; "
                f"sub.rn.{kind}x2 {into}, {into}, {zero}; "
            )
        # The product copies a code twice: to put its magnitude in place, and to put its sign.
        shift = 4 * (index % 2)
        return (
            f"shr.b32 {into}, {word}, {8 * (index // 2)}; "
            f"and.b32 {into}, {into}, {0x000F000F << shift}; "
            f"mul.lo.u32 {into}, {into}, {0x1040 >> shift}; and.b32 {into}, {into}, 0x81c081c0; "
        )

    steps = ""
    for first, sums in ((0, "{$4, $5, $6, $7}"), (2, "{s0, s1, s2, s3}")):
        steps += "".join(widened(f"a{i}", i % 2, first + i // 2) for i in range(4))
        steps += (
            f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {{s0, s1, s2, s3}}, "
            f"{{a0, a1, a2, a3}}, {{${12 + first}, ${13 + first}}}, {sums}; "
        )
    results = "".join(f"mov.f32 ${i}, s{i}; " for i in range(4))
    return f"{{ .reg .b32 a<4>; .reg .f32 s<4>; {steps}{results}}}"


_OPERANDS = gl.constexpr(",".join(["=f"] * 4 + ["f"] * 4 + ["r"] * 8))


@gluon.jit
def _zero_pairs(scaling, place, live, DTYPE: gl.constexpr):
    """What an int4 code at its zero point is widened to."""
    if len(scaling) > 1:
        zero = gl.load(scaling[1] + place, live, 0).to(gl.int32)
    else:
        zero = gl.full_like(place, SYMMETRIC_ZERO, dtype=gl.int32)
    return zero * 0x00010001 + _unit_bits(DTYPE)


@gluon.jit
def dot_products(
    x_rows, words, scaling, numbers, live,
    K: gl.constexpr, BLOCK_K: gl.constexpr, CODE: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    """Each slot's x times two sets of rows, as two tensors [slots, ROWS, 1].

    `words` points at both sets. `numbers` counts them among the rows of all experts, as the scales
    and any zero points in `scaling` do.
    """
    DTYPE: gl.constexpr = x_rows.dtype.element_ty
    GROUP_WORDS: gl.constexpr = min(GROUP, RUN) // _WORD  # of one run
    slot, row, first_runs = indices(live.shape[0], BLOCK_K // RUN)
    nothing = gl.zeros_like(slot + row + first_runs).to(gl.float32)
    upper, lower = nothing, nothing
    for step in range((K - 1) // BLOCK_K + 1):
        run = step * (BLOCK_K // RUN) + first_runs
        inside = live & (run < K // RUN)
        x = _load_x(x_rows.to(gl.pointer_type(gl.int32)), inside, row, run, CODE)
        upper_words = _load_four(words[0] + 4 * run, inside)
        lower_words = _load_four(words[1] + 4 * run, inside)
        for first in gl.static_range(0, RUN // _WORD, GROUP_WORDS):
            group = (RUN * run + _WORD * first) // GROUP
            places = numbers[0] * (K // GROUP) + group, numbers[1] * (K // GROUP) + group
            zeros = (
                _zero_pairs(scaling, places[0], inside, DTYPE),
                _zero_pairs(scaling, places[1], inside, DTYPE),
            )
            sums = (nothing,) * 4
            for word in gl.static_range(first, first + GROUP_WORDS):
                codes = upper_words[word], lower_words[word]
                sums = gl.inline_asm_elementwise(
                    _word_products(CODE, DTYPE), _OPERANDS, sums + codes + zeros + x[word],
                    (gl.float32,) * 4, False, 1,
                )  # fmt: skip
            upper += sums[0] * scale_values(gl.load(scaling[0] + places[0], inside, 0), CODE)
            lower += sums[2] * scale_values(gl.load(scaling[0] + places[1], inside, 0), CODE)
    FACTOR: gl.constexpr = 1.0 if CODE == "int4" else _SHORTFALL
    return gl.sum(upper, 2)[:, :, None] * FACTOR, gl.sum(lower, 2)[:, :, None] * FACTOR
