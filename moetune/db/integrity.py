"""Looking for damage in an SQLite file. PostgreSQL looks after its own pages and types."""

from sqlalchemy import Connection, Table

from moetune.db.migrate import known_versions
from moetune.db.schema import results, runs

# SQLite stores any value in any column, and one typed in by hand would fail far from its cause.
_FITS = {
    int: "typeof({0}) = 'integer'",
    float: "abs({0}) < 1e300 AND typeof({0}) = 'real'",
    str: "typeof({0}) = 'text'",
}


def find_damage(connection: Connection, version: str | None) -> str | None:
    """What is wrong with the file, if anything. Reads all of it."""
    verdict: str = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar_one()
    if verdict != "ok":
        return verdict.splitlines()[-1]
    for table in (results, runs) if version == known_versions()[-1] else ():
        if column := connection.exec_driver_sql(_first_misfit(table)).scalar():
            return f"{table.name}.{column} holds a value of the wrong kind"
    return None


def _first_misfit(table: Table) -> str:
    cases = " ".join(
        f"WHEN {column.name} NOT NULL AND NOT ({fits.format(column.name)}) THEN '{column.name}'"
        for column in table.columns
        if (fits := _FITS.get(column.type.python_type))
    )
    return f"SELECT CASE {cases} END AS misfit FROM {table.name} WHERE misfit NOT NULL LIMIT 1"
