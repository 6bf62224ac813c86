"""The queue's jobs: how each is stored, which are merged, and which share a lease."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple
from typing import NamedTuple

from moetune.db.encoding import key_id
from moetune.spec import DEFAULT_TOKENS, Key, Toolchain
from moetune.table.token_counts import has_close, rounded

MAX_EXACT_COUNTS = 32  # of one layer; its further token counts are rounded
REVALIDATION = "stale:"  # starts the id of each revalidation


class Job(NamedTuple):
    key: Key
    toolchain: Toolchain | None = None  # None for a miss

    @property
    def id(self) -> str:
        if self.toolchain is None:
            return key_id(self.key)
        return REVALIDATION + key_id(self.key) + json.dumps(astuple(self.toolchain))

    def to_json(self) -> str:
        return json.dumps([*self.key, *(astuple(self.toolchain) if self.toolchain else ())])

    @classmethod
    def from_json(cls, text: str) -> "Job":
        values, size = json.loads(text), len(Key._fields)
        return cls(Key(*values[:size]), Toolchain(*values[size:]) if values[size:] else None)


def round_crowded(
    reports: Iterable[tuple[Key, int]], queued: Iterable[Key]
) -> Iterator[tuple[Key, int]]:
    """The reports, with rounded token counts where a layer has its fill of exact ones."""
    counts = defaultdict[Key, set[int]](set)
    for key in queued:
        counts[key.layer].add(key.tokens)
    for key, requests in reports:
        held = counts[key.layer]
        is_exact = key.tokens in held or len(held) < MAX_EXACT_COUNTS
        tokens = key.tokens if is_exact else rounded(key.tokens)
        held.add(tokens)
        yield key._replace(tokens=tokens), requests


def most_requested(requests: Mapping[Job, int]) -> list[Job]:
    """One lease's worth of these jobs, which come most requested first.

    Misses go before revalidations, whose askers have a measured config meanwhile.
    """
    candidates = [job for job in requests if job.toolchain is None] or list(requests)
    demand = Counter[tuple[Key, Toolchain | None]]()
    for job in candidates:
        demand[job.key.layer, job.toolchain] += requests[job]
    [(chosen, _)] = demand.most_common(1)
    taken: dict[int, Job] = {}
    for job in candidates:
        is_covered = job.toolchain is None and has_close(job.key.tokens, taken)
        has_room = len(taken) < len(DEFAULT_TOKENS)
        if has_room and (job.key.layer, job.toolchain) == chosen and not is_covered:
            taken[job.key.tokens] = job
    return list(taken.values())
