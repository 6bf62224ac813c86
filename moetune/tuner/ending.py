"""Why a search ended."""

from collections.abc import Iterable
from enum import StrEnum


class Ending(StrEnum):
    """In order: a run ended for the first of these that ended one of its searches."""

    BUDGET = "budget"
    TRIALS = "trials"
    SETTLED = "settled"
    EXHAUSTED = "exhausted"  # nothing was left to propose


def joint_ending(endings: Iterable[Ending | None]) -> Ending | None:
    found = set(endings)
    return next((ending for ending in Ending if ending in found), None)
