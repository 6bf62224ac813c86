"""Devices, runs, trials, and best configs with their history."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _required(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names.split()]


def _optional(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names.split()]


def upgrade() -> None:
    op.create_table(
        "devices",
        *_required(sa.Text, "id record"),
        *_required(sa.BigInteger, "revision"),
        sa.PrimaryKeyConstraint("id", "revision", name="pk_devices"),
    )
    op.create_table(
        "runs",
        *_required(sa.Text, "id device_id device"),
        *_required(sa.Integer, "experts top_k hidden ffn"),
        *_required(sa.Text, "dtype activation target routing origin toolchain settings"),
        *_required(sa.Double, "started_at"),
        *_optional(sa.Double, "finished_at"),
        sa.PrimaryKeyConstraint("id", name="pk_runs"),
    )
    op.create_table(
        "trials",
        *_required(sa.Text, "run_id"),
        *_required(sa.Integer, "number tokens"),
        *_required(sa.Text, "config status detail"),
        *_optional(sa.Double, "latency_us noise_us"),
        *_required(sa.Boolean, "final"),
        sa.PrimaryKeyConstraint("run_id", "number", name="pk_trials"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name="fk_trials_run_id"),
    )
    op.create_table(
        "results",
        *_required(sa.Integer, "id"),
        *_required(sa.Text, "key_id digest"),
        *_required(sa.BigInteger, "revision"),
        *_optional(sa.BigInteger, "until"),
        *_required(sa.Boolean, "rolled_back"),
        *_required(sa.Text, "device_id device"),
        *_required(sa.Integer, "experts tokens ffn"),
        *_optional(sa.Integer, "hidden top_k"),
        *_required(sa.Text, "dtype activation target op routing variant config origin toolchain"),
        *_optional(sa.Double, "latency_us incumbent_us default_us floor_us noise_us"),
        *_required(sa.Double, "created_at"),
        *_optional(sa.Text, "incumbent run_id source"),
        sa.PrimaryKeyConstraint("id", name="pk_results"),
    )
    op.create_index("ix_results_key_id", "results", ["key_id"])
    op.create_index("ix_results_revision", "results", ["revision"])
    op.create_index("ix_results_layer", "results", ["device_id", "experts", "ffn"])
    best = sa.text("until IS NULL")
    op.create_index(
        "uq_results_best",
        "results",
        ["key_id"],
        unique=True,
        sqlite_where=best,
        postgresql_where=best,
    )
