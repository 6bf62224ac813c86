"""From a path or URL to what SQLite or PostgreSQL needs in order to connect."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from sqlalchemy import URL, Engine, create_engine, exc, make_url

from moetune.errors import InputError

# No message here quotes the URL, or a parser's words about it: either may hold a password.
_MALFORMED = "the database URL is malformed; in a password, write @ as %40 and % as %25"
_POSTGRES = ("postgresql", "postgres")


class Location(NamedTuple):
    name: str  # safe to print
    path: Path | None  # None for PostgreSQL
    options: Mapping[str, Any]  # SQLite's URI parameters, or libpq's keywords


def parse_location(location: str) -> Location:
    scheme, is_url, rest = location.partition("://")
    if not is_url:
        return _file(location, {})
    backend = scheme.partition("+")[0]
    if backend in _POSTGRES:
        options = _libpq_options(f"postgresql://{rest}")
        port = f":{options['port']}" if options.get("port") else ""
        user = f"{options['user']}@" if options.get("user") else ""
        name = f"postgresql://{user}{options.get('host', '')}{port}/{options.get('dbname', '')}"
        return Location(name, None, options)
    if backend in ("http", "https"):
        raise InputError("this command needs a database, and cannot work on a service's URL")
    if backend != "sqlite" or not (url := _url(location)).database:
        kind = f", not {backend}://" if backend.isalnum() else ""
        raise InputError(f"a database is a file path, sqlite:///PATH or postgresql://...{kind}")
    options = {name: values[-1] for name, values in url.normalized_query.items()}
    is_uri = options.pop("uri", "").lower() in ("true", "1") and url.database.startswith("file:")
    return _file(unquote(urlsplit(url.database).path) if is_uri else url.database, options)


def _url(location: str) -> URL:
    try:
        return make_url(location)
    except (exc.ArgumentError, ValueError):
        raise InputError(_MALFORMED) from None


def _file(name: str, options: Mapping[str, str]) -> Location:
    # An unset shell variable must not mean the default database, nor :memory: a file so named.
    if options.get("mode") == "memory":
        name = ":memory:"
    if name.strip() in ("", ":memory:"):
        raise InputError(f"a database needs a file name or a URL, not {name!r}")
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?", options.get("timeout", "0")):
        raise InputError("the database URL's timeout must be a number of seconds")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - never raises
    return Location(str(path), path, options)


def _libpq_options(location: str) -> dict[str, Any]:
    try:
        from psycopg import ProgrammingError
        from psycopg.conninfo import conninfo_to_dict
    except ImportError:
        raise InputError("PostgreSQL needs psycopg: install moetune's postgres extra") from None
    # SQLAlchemy's spellings, which libpq misreads: a / in the password, and ?host=NAME:PORT.
    if re.search(r"^\w+://[^/@:]*:[^/@?]*/[^@?]*@|[?&]host=[^&:]*:[0-9]+(&|$)", location):
        url = _url(location).set(drivername="postgresql+psycopg")
        try:
            options = dict(url.get_dialect()().create_connect_args(url)[1])
        except exc.ArgumentError:
            raise InputError(_MALFORMED) from None
    else:
        try:
            options = dict(conninfo_to_dict(location))
        except (ProgrammingError, UnicodeError):
            raise InputError(_MALFORMED) from None
    # A stray @ moves part of a password into a field that messages show.
    host, user, port = (str(options.get(name, "")) for name in ("host", "user", "port"))
    is_stray = "@" in host[1:] and not host.startswith("/")
    if is_stray or "?" in user or "@" in str(options.get("dbname")) or port.strip("0123456789,"):
        raise InputError(_MALFORMED)
    return options


def postgres_engine(options: Mapping[str, Any]) -> Engine:
    return create_engine(
        "postgresql+psycopg://",
        connect_args={"connect_timeout": "10", **options},
        pool_pre_ping=True,
        isolation_level="READ COMMITTED",  # a writer must see what it waited for
    )
