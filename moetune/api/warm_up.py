"""Work that rows share, done before the service answers so that no lookup waits for it."""

from contextlib import suppress
from itertools import islice

from moetune.table import Table
from moetune.table.verdicts import brief_config, why_stale, why_unusable

MAX_CONFIGS = 4096  # more would only delay the start: the native target keeps no more parsed


def warm_up(table: Table) -> None:
    """Judge one row of each config. Targets keep their kernels' hashes and what they parse."""
    rows = {(row.key.device, row.config): row for row in table.entries}
    for row in islice(rows.values(), MAX_CONFIGS):
        # A fault in another package's target must fail only the lookups of that target's rows.
        with suppress(Exception):
            why_stale(row)
            brief_config(row.key, row.config)
            if device := table.find_device(row.key.device):
                why_unusable(row.config, device, row.key)
