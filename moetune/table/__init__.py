"""The tuning table: what is asked of it, the one lookup, and the one promotion rule."""

from moetune.table.lookup import Table, unknown_device
from moetune.table.query import Answer, Query
from moetune.table.series import MAX_TOKEN_RATIO
from moetune.table.verdicts import why_stale, why_unusable

misfit = why_unusable  # the first release's name

__all__ = ["MAX_TOKEN_RATIO", "Answer", "Query", "Table", "misfit", "unknown_device", "why_stale"]
