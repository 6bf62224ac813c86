"""The tables as they stand after the last migration. A change here needs a new migration."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    false,
    text,
)

# SQLite alters a table by rebuilding it, which needs every constraint to have a name.
metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
    }
)

devices = Table(
    "devices",
    metadata,
    Column("id", Text, primary_key=True),  # spec.device_id of the name
    Column("revision", BigInteger, primary_key=True),  # a snapshot number; the latest holds
    Column("record", Text, nullable=False),  # JSON
)

runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("device_id", Text, nullable=False),
    Column("device", Text, nullable=False),  # JSON: the limits that this run saw
    Column("experts", Integer, nullable=False),
    Column("top_k", Integer, nullable=False),
    Column("hidden", Integer, nullable=False),
    Column("ffn", Integer, nullable=False),
    Column("dtype", Text, nullable=False),
    Column("activation", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("routing", Text, nullable=False),
    Column("origin", Text, nullable=False),
    Column("toolchain", Text, nullable=False),  # JSON
    Column("settings", Text, nullable=False),  # JSON
    Column("started_at", Double, nullable=False),
    Column("finished_at", Double),
)

trials = Table(
    "trials",
    metadata,
    Column("run_id", Text, ForeignKey("runs.id"), primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("tokens", Integer, nullable=False),
    Column("config", Text, nullable=False),  # JSON
    Column("status", Text, nullable=False),
    Column("latency_us", Double),
    Column("noise_us", Double),
    Column("final", Boolean, nullable=False),
    Column("detail", Text, nullable=False),
)

# Every winner there has been. A row is the best config of its key and Triton release from the
# snapshot number in `revision` to before that in `until`, so the table of any snapshot can be read.
# Rows are never deleted.
results = Table(
    "results",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("key_id", Text, nullable=False, index=True),  # a hash of the key's identity
    Column("digest", Text, nullable=False),  # a hash of the whole entry
    Column("revision", BigInteger, nullable=False, index=True),
    Column("until", BigInteger),
    Column("rolled_back", Boolean, nullable=False),
    Column("device_id", Text, nullable=False),
    Column("device", Text, nullable=False),
    Column("experts", Integer, nullable=False),
    Column("tokens", Integer, nullable=False),
    Column("hidden", Integer),
    Column("ffn", Integer, nullable=False),
    Column("top_k", Integer),
    Column("dtype", Text, nullable=False),
    Column("activation", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("op", Text, nullable=False),
    Column("routing", Text, nullable=False),
    Column("variant", Text, nullable=False),
    Column("config", Text, nullable=False),  # JSON
    Column("origin", Text, nullable=False),
    Column("latency_us", Double),
    Column("incumbent", Text),  # JSON
    Column("incumbent_us", Double),
    Column("default_us", Double),
    Column("floor_us", Double),
    Column("noise_us", Double),
    Column("toolchain", Text, nullable=False),  # JSON
    Column("created_at", Double, nullable=False),
    Column("run_id", Text),  # no foreign key: a table file carries results without their runs
    Column("source", Text),  # JSON
    Column("triton_release", Text, nullable=False, server_default=""),  # toolchains.release_of
    Column("withdrawn", Boolean, nullable=False, server_default=false()),
    # Between these snapshot numbers, nothing promotes a rolled back or withdrawn row's config.
    Column("barred_at", BigInteger, index=True),
    Column("allowed_at", BigInteger, index=True),
    Index(
        "uq_results_best",
        "key_id",
        "triton_release",
        unique=True,
        sqlite_where=text("until IS NULL"),
        postgresql_where=text("until IS NULL"),
    ),
    Index("ix_results_layer", "device_id", "experts", "ffn"),
)

# See snapshots.py. The numbers between `previous_snapshot` and `first_snapshot` are skipped.
eras = Table(
    "eras",
    metadata,
    Column("id", Text, primary_key=True),
    Column("previous_snapshot", BigInteger, nullable=False),
    Column("first_snapshot", BigInteger, nullable=False),
    Column("restored", Boolean, nullable=False),
)

misses = Table(
    "misses",
    metadata,
    Column("key_id", Text, primary_key=True),
    Column("device_id", Text, nullable=False),
    Column("key", Text, nullable=False),  # JSON
    Column("requests", BigInteger, nullable=False),
    Column("first_seen_at", Double, nullable=False),
    Column("last_seen_at", Double, nullable=False),
    Column("available_at", Double, nullable=False),  # when its lease, or its pause, ends
    Column("attempts", Integer, nullable=False),
    Column("lease_id", Text),
    Column("worker", Text),
    Column("error", Text),
)
