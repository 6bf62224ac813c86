"""Which stale rows a fleet's workers can bring up to date."""

import re

from moetune.spec import Entry, Key, Origin, Toolchain
from moetune.table.lookup import Table
from moetune.table.toolchains import rows_for, triton_release
from moetune.table.verdicts import why_stale

# Any other routing profile is a file on the machine that tuned the row.
GENERATED_ROUTING = r"^(uniform|zipf:[0-9]{1,2}(\.[0-9]{1,6})?)$"
_is_generated = re.compile(GENERATED_ROUTING).fullmatch


def can_retime(row: Entry) -> bool:
    """An imported row was never timed, and names no whole layer."""
    was_timed = row.origin in (Origin.MEASURED, Origin.REPLAYED)
    return was_timed and _is_generated(row.key.routing) is not None


def row_to_retime(table: Table, key: Key, asker: Toolchain) -> Entry | None:
    """The row of this key that the asker gets, if that is stale and can be re-timed."""
    rows = [row for row in table.layers.get(key.layer, ()) if row.key.tokens == key.tokens]
    for row in rows_for(rows, asker.triton):
        if can_retime(row) and why_stale(row, asker):
            return row
    return None


def can_stand_in(worker: Toolchain, asker: Toolchain) -> bool:
    """Whether what the worker measures would hold for the asker."""
    release = triton_release(worker.triton)
    revisions = {worker.kernel_revision, asker.kernel_revision} - {None}
    return bool(release) and release == triton_release(asker.triton) and len(revisions) <= 1
