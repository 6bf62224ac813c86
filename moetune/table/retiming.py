"""Which stale rows a fleet's workers can bring up to date."""

import re

from moetune.spec import Entry, Origin

# Any other routing profile is a file on the machine that tuned the row.
GENERATED_ROUTING = r"^(uniform|zipf:[0-9]{1,2}(\.[0-9]{1,6})?)$"
_is_generated = re.compile(GENERATED_ROUTING).fullmatch


def can_retime(row: Entry) -> bool:
    """An imported row was never timed, and names no whole layer."""
    was_timed = row.origin in (Origin.MEASURED, Origin.REPLAYED)
    return was_timed and _is_generated(row.key.routing) is not None
