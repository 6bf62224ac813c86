"""A key has one best row for each Triton release. Which of them a caller gets."""

from collections.abc import Iterable
from functools import lru_cache

from moetune.spec import Entry, Key, Origin
from moetune.spec.versions import release

Slot = tuple[Key, str]  # a key's identity and a Triton release: the place of one best row

# A row of any other origin is never used, so it must not displace one that is.
_TRUST = {Origin.IMPORTED: 1, Origin.REPLAYED: 2, Origin.MEASURED: 3}


def trust(entry: Entry) -> int:
    return _TRUST.get(entry.origin, 0)


@lru_cache(maxsize=256)
def triton_release(version: str | None) -> str:
    """Such as "3.6" for "3.6.1", and "" for an unknown version. Stored in every database."""
    return ".".join(map(str, release(version)[:2]))


def release_of(entry: Entry) -> str:
    """An engine's file is replaced whole, whatever version it is tagged with, so it has none."""
    return "" if entry.key.hidden is None else triton_release(entry.toolchain.triton)


def slot_of(entry: Entry) -> Slot:
    return entry.key.identity, release_of(entry)


def preference(entry: Entry, triton: str | None) -> tuple[object, ...]:
    """Of a key's rows, a caller with this Triton gets the one for which this is largest.

    That is its own release's. Else it is the most trusted, and of those the latest release before
    the caller's, so that a canary changes nothing for others; else the first release after it.
    A caller whose Triton is unknown gets the newest.
    """
    row, caller = release(release_of(entry)), release(triton)[:2]
    is_own = bool(caller) and row == caller and entry.origin.is_known
    is_newer = bool(caller) and row > caller
    order = tuple(-part for part in row) if is_newer else row
    return is_own, trust(entry), bool(row), not is_newer, order


def rows_for(entries: Iterable[Entry], triton: str | None) -> list[Entry]:
    """One row of each key: the one that a caller with this Triton gets."""
    chosen: dict[Key, Entry] = {}
    for entry in entries:
        rival = chosen.setdefault(key := entry.key.identity, entry)
        if rival is not entry and preference(entry, triton) > preference(rival, triton):
            chosen[key] = entry
    return list(chosen.values())
