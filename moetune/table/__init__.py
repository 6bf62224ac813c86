"""The tuning table: what is asked of it, the one lookup, and the one promotion rule."""

from moetune.table.lookup import Table, unknown_device
from moetune.table.query import Answer, Query
from moetune.table.series import MAX_TOKEN_RATIO

__all__ = ["MAX_TOKEN_RATIO", "Answer", "Query", "Table", "unknown_device"]
