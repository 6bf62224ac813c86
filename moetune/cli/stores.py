"""What `--db` opens for the commands that also work against a service."""

from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from moetune.errors import InputError
from moetune.spec import settings

if TYPE_CHECKING:
    from moetune.db.store import Store
    from moetune.fleet.remote import RemoteStore

AnyStore: TypeAlias = "Store | RemoteStore"
DbOrService = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="PATH|URL",
        help="SQLite file, PostgreSQL URL or a service's URL. Default: MOETUNE_DB, else your data"
        " folder.",
    ),
]


def open_store(location: str | None, *, create: bool = False, upgrade: bool = True) -> AnyStore:
    location = settings.database_location(location)
    if location.lower().startswith(("http://", "https://")):
        from moetune.fleet.remote import RemoteStore

        return RemoteStore(location, settings.token())
    from moetune.db.store import Store

    return Store(location, create, upgrade=upgrade)


def existing_store(location: str | None, *, upgrade: bool = True) -> AnyStore:
    store = open_store(location, upgrade=upgrade)
    if not store.exists:
        store.close()
        raise InputError(f"there is no database at {store.name}")
    return store
