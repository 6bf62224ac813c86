"""Prefill brings every token count there is, and counts that are close share their best config."""

from collections.abc import Iterable

SAME_TOKENS_RATIO = 1.1
_KEPT_BITS = 4


def has_close(tokens: int, others: Iterable[int]) -> bool:
    return any(max(tokens, other) <= SAME_TOKENS_RATIO * min(tokens, other) for other in others)


def rounded(tokens: int) -> int:
    """A close count, of which there are eight from one power of two to the next."""
    step = 1 << max(tokens.bit_length() - _KEPT_BITS, 0)
    return (tokens + step // 2) // step * step
