"""Adds the uploads of queued jobs, and their blocks."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "upload",
        sa.Column("user", sa.String, primary_key=True),
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("used_unix_time", sa.BigInteger, nullable=False),
        sa.Column("sealed_parts", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "block",
        sa.Column("name", sa.LargeBinary, primary_key=True),
        sa.Column("user", sa.String, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("used_unix_time", sa.BigInteger, nullable=False),
    )
    op.create_index("ix_block_user", "block", ["user"])
    op.create_table(
        "block_data",
        sa.Column("name", sa.LargeBinary, primary_key=True),
        sa.Column("sealed", sa.LargeBinary, nullable=False),
    )
