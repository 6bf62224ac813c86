"""Rows that were once best, and what became of them."""

from enum import StrEnum
from typing import NamedTuple

from moetune.spec import Entry


class Fate(StrEnum):
    REPLACED = "replaced"
    ROLLED_BACK = "rolled back"
    WITHDRAWN = "withdrawn"


class FormerWinner(NamedTuple):
    entry: Entry
    fate: Fate
    barred: bool  # rolled back or withdrawn, and not allowed since: its config is never promoted


class Rollback(NamedTuple):
    undone: Entry
    restored: Entry
