"""A best config for each Triton release, withdrawals, and the database's identity."""

import json
import re
import uuid

import sqlalchemy as sa
from alembic import op

from moetune.db.errors import decoding

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    for column in (
        sa.Column("triton_release", sa.Text, nullable=False, server_default=""),
        sa.Column("withdrawn", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("barred_at", sa.BigInteger),
        sa.Column("allowed_at", sa.BigInteger),
    ):
        op.add_column("results", column)
    _fill_releases()
    op.execute("UPDATE results SET barred_at = 0 WHERE rolled_back")
    op.create_index("ix_results_barred_at", "results", ["barred_at"])
    op.create_index("ix_results_allowed_at", "results", ["allowed_at"])
    op.drop_index("uq_results_best", "results")
    best = sa.text("until IS NULL")
    op.create_index(
        "uq_results_best",
        "results",
        ["key_id", "triton_release"],
        unique=True,
        sqlite_where=best,
        postgresql_where=best,
    )
    eras = op.create_table(
        "eras",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("previous_snapshot", sa.BigInteger, nullable=False),
        sa.Column("first_snapshot", sa.BigInteger, nullable=False),
        sa.Column("restored", sa.Boolean, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_eras"),
    )
    first = {"id": uuid.uuid4().hex, "previous_snapshot": 0, "first_snapshot": 1, "restored": False}
    op.bulk_insert(eras, [first])


@decoding()
def _fill_releases() -> None:
    connection = op.get_bind()
    texts = connection.scalars(sa.text("SELECT DISTINCT toolchain FROM results")).all()
    by_release: dict[str, list[str]] = {}
    for text in texts:
        numbers = re.findall(r"[0-9]{1,9}", dict(json.loads(text)).get("triton") or "")[:2]
        by_release.setdefault(".".join(str(int(part)) for part in numbers), []).append(text)
    change = sa.text(
        "UPDATE results SET triton_release = :release"
        " WHERE toolchain IN :toolchains AND hidden IS NOT NULL"
    ).bindparams(sa.bindparam("toolchains", expanding=True))
    for release, toolchains in by_release.items():
        connection.execute(change, {"release": release, "toolchains": toolchains})
