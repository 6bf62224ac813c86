"""Whose database this is, how old it is, and bringing it up to date."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

from moetune.errors import InputError, MoetuneError

_SCRIPTS = Path(__file__).with_name("migrations")
_OWN_TABLES = {"alembic_version", "devices", "runs", "trials", "results"}


def known_versions() -> list[str]:
    """Oldest first. Read from file names, since importing Alembic would slow every command."""
    return sorted(path.name[:4] for path in _SCRIPTS.glob("versions/[0-9]*.py"))


def schema_version(connection: Connection, name: str) -> str | None:
    """The database's version, or None if it is empty. Refuses foreign and newer ones."""
    tables = set(inspect(connection).get_table_names())
    if not tables:
        return None
    if not tables >= _OWN_TABLES:
        raise InputError(f"{name} is not a moetune database, or has lost some of its tables")
    versions = list(connection.scalars(text("SELECT version_num FROM alembic_version")))
    if len(versions) != 1:
        raise InputError(f"{name} is damaged: it does not say which schema version it has")
    if versions[0] not in known_versions():
        raise InputError(
            f"{name} has schema version {versions[0]}, newer than this moetune knows "
            f"({known_versions()[-1]}): upgrade moetune"
        )
    return str(versions[0])


def upgrade(connection: Connection, name: str) -> None:
    """Migrate inside the caller's write transaction, so that it happens whole or not at all."""
    from alembic import command
    from alembic.config import Config

    # Another process may have migrated while this one waited for the lock.
    if schema_version(connection, name) == known_versions()[-1]:
        return
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_SCRIPTS).replace("%", "%%"))
    command.upgrade(config, "head")
    on_sqlite = connection.dialect.name == "sqlite"
    if on_sqlite and connection.exec_driver_sql("PRAGMA foreign_key_check").first():
        raise MoetuneError(f"upgrading {name} would leave trials without their run")
