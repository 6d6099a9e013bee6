"""Adds events, the baselines that they are derived from, and their counters."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "event",
        sa.Column("sequence", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("id", sa.String, nullable=False),
        sa.Column("instance_id", sa.String, nullable=False),
        sa.Column("instance", sa.String, nullable=False),
        sa.Column("unix_ns", sa.BigInteger, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    for column in ("id", "instance_id", "instance", "unix_ns"):
        op.create_index(f"ix_event_{column}", "event", [column])
    op.create_table(
        "baseline",
        sa.Column("instance_id", sa.String, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    counters = {"history_id": secrets.randbits(48), "last_event": 0, "last_forgotten_event": 0}
    op.bulk_insert(
        sa.table("counter", sa.column("name", sa.String), sa.column("value", sa.BigInteger)),
        [{"name": name, "value": value} for name, value in counters.items()],
    )
