"""What `--op`, `--layout` and `--unordered` say, and the GEMMs that `tune` is given with them."""

from collections.abc import Sequence
from dataclasses import replace

from moetune.cli.options import LAYOUT_OPS
from moetune.cli.shape import ShapeFlags
from moetune.errors import InputError
from moetune.models.dtype import DEFAULT_DTYPE
from moetune.spec import (
    EXPERTS,
    GROUPED_MM,
    UNORDERED,
    GemmShape,
    Shape,
    check_choice,
    layer_variant,
)
from moetune.targets import NATIVE, load_target
from moetune.tuner.request import parse_numbers, parse_tokens

GEMM_SYNTAX = "G,N,K[:ROWS,...]"
Cases = dict[Shape, tuple[int, ...] | None]  # each shape's token counts; None for the default ones


def checked_variant(
    op: str | None,
    layout: str | None,
    target: str | None,
    unordered: bool = False,
    ep_size: int | None = None,
) -> str | None:
    """The variant as keys spell it. Refuses flags that do not go together."""
    kernel = load_target(NATIVE if target is None else target)
    if op is not None:
        kernel.check_op(op)
    if unordered:
        try:
            kernel.check_op(op or EXPERTS, UNORDERED)
        except InputError as error:
            raise InputError(f"--{UNORDERED} does not apply: {error}") from None
    if ep_size is not None:
        if op == GROUPED_MM:
            raise InputError(f"--ep applies to an expert layer, not to {op}")
        kernel.check_op(op or EXPERTS, layer_variant(ep_size, unordered))
    if layout is None:
        return layer_variant(ep_size or 1, unordered) if unordered or ep_size else None
    if op not in LAYOUT_OPS:
        raise InputError(f"--layout needs --op {' or '.join(LAYOUT_OPS)}")
    check_choice("layout", layout.lower(), LAYOUT_OPS[op])
    kernel.check_op(op, layout.lower())
    return layout.lower()


def gemm_cases(
    flags: ShapeFlags, texts: Sequence[str], layout: str | None, tokens: tuple[int, ...] | None
) -> Cases:
    """The GEMMs of the shape flags and of each `--shape`, in one layout or else in both."""
    if flags.model is not None or flags.warning_text is not None:
        raise InputError(f"a model names an expert layer; for {GROUPED_MM} give --shape G,N,K")
    known = flags.layers(NATIVE)[0]
    checked_variant(GROUPED_MM, layout, NATIVE, ep_size=known.ep_size)
    named = [_parse_gemm(text) for text in texts]
    sizes = [size for size in (known.experts, known.ffn, known.hidden) if size is not None]
    if len(sizes) == 3:
        named.insert(0, (tuple(sizes), None))
    elif sizes or not named:
        raise InputError(
            "name the GEMM with --shape G,N,K, or with --experts G, --ffn N and --hidden K"
        )
    cases: Cases = {}
    for (groups, n, k), rows in named:
        gemm = GemmShape(
            groups, known.top_k or 1, k, n, known.dtype or DEFAULT_DTYPE, known.activation or "silu"
        )
        for variant in [layout] if layout else LAYOUT_OPS[GROUPED_MM]:
            shape, counts = replace(gemm, variant=variant), rows or tokens
            if shape in cases and cases[shape] != counts:
                raise InputError(f"give {groups},{n},{k} once, with all its rows: {GEMM_SYNTAX}")
            cases[shape] = counts
    return cases


def _parse_gemm(text: str) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """Its G, N and K, and its own row counts if it has any."""
    head, colon, rows = text.partition(":")
    sizes = parse_numbers("a GEMM's sizes", head)
    if len(sizes) != 3:
        raise InputError(f"a shape of {GROUPED_MM} must be {GEMM_SYNTAX}, not {text!r}")
    return sizes, parse_tokens(rows) if colon else None
