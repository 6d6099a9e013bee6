"""Adds submissions, jobs and their counters."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "submission",
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        *(sa.Column(name, sa.String, nullable=False) for name in ("uid", "owner", "name")),
        sa.Column("request_key", sa.String, nullable=True),
        sa.Column("request_digest", sa.LargeBinary, nullable=False),
        sa.Column("job_count", sa.Integer, nullable=False),
        sa.Column("end_unix_time", sa.BigInteger, nullable=True),
        sa.Column("revision", sa.BigInteger, nullable=False),
        *(sa.Column(name, sa.LargeBinary, nullable=False) for name in ("data", "private")),
        sa.Column("sealed_spec", sa.LargeBinary, nullable=True),
    )
    for column in ("uid", "owner", "name", "request_key", "end_unix_time", "revision"):
        op.create_index(f"ix_submission_{column}", "submission", [column], unique=column == "request_key")
    op.create_table(
        "job",
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("array_index", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("is_active", sa.Boolean, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_index("ix_job_is_active", "job", ["is_active", "number", "array_index"])
    op.create_index("ix_job_revision", "job", ["revision"])
    op.bulk_insert(
        sa.table("counter", sa.column("name", sa.String), sa.column("value", sa.BigInteger)),
        [{"name": name, "value": 0} for name in ("job_revision", "last_submission")],
    )
