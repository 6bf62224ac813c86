"""What goes wrong with a database, in plain words."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy.exc import DBAPIError

from moetune.errors import InputError, MoetuneError

LOCK_TIMEOUT_S = 60
UNREADABLE = (ValueError, TypeError, KeyError, RecursionError)  # what decoding a bad row raises


class UnusableDatabaseError(InputError):
    """Bad input to a command, but not the fault of a service's caller."""


class UnknownSnapshotError(InputError):
    """A snapshot number that the database has not reached, or that a restore has lost."""


class DamagedRowError(Exception):
    """A row that cannot be decoded. The transaction around it adds the database's name."""


def replaced_error(name: str) -> UnusableDatabaseError:
    return UnusableDatabaseError(
        f"the database {name} was replaced while in use: start again to use the new one"
    )


@contextmanager
def decoding() -> Iterator[None]:
    try:
        yield
    except UNREADABLE as error:
        raise DamagedRowError(error) from error


def error_code(error: DBAPIError) -> str:
    """SQLite's primary result code, such as BUSY, or PostgreSQL's SQLSTATE."""
    if name := getattr(error.orig, "sqlite_errorname", None):
        return str(name).split("_")[1]
    return getattr(error.orig, "sqlstate", None) or ""


def explain(error: DBAPIError, name: str, opening: bool) -> MoetuneError:
    code, cause = error_code(error), str(error.orig).partition("\n")[0]
    if code in ("FULL", "53100"):
        return MoetuneError(f"cannot write {name}: the disk is full; what was stored is intact")
    if code == "IOERR":
        return MoetuneError(f"cannot use {name}: {cause}; is the disk full?")
    if code == "BUSY":
        return MoetuneError(f"{name} is locked by another process (waited {LOCK_TIMEOUT_S} s)")
    if code in ("NOTADB", "CORRUPT", "ERROR", "42P01", "42703") or "decode to UTF-8" in cause:
        return UnusableDatabaseError(f"{name} is damaged, or not a moetune database: {cause:.200}")
    if opening or code in ("CANTOPEN", "READONLY", "PERM", "42501"):
        return UnusableDatabaseError(f"cannot use {name}: {cause}")
    return MoetuneError(f"the database {name} failed: {cause}")
