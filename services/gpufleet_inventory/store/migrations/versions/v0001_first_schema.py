"""Creates the tables for instances, other resources, the revision counter and receipts."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "instance",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_index("ix_instance_name", "instance", ["name"], unique=True)
    op.create_table(
        "record",
        sa.Column("type", sa.String, primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    counter = op.create_table(
        "counter",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("value", sa.BigInteger, nullable=False),
    )
    op.bulk_insert(counter, [{"name": "revision", "value": 0}])
    op.create_table(
        "receipt",
        sa.Column("request_id", sa.String, primary_key=True),
        sa.Column("request_type", sa.String, nullable=False),
        sa.Column("request", sa.LargeBinary, nullable=False),
        sa.Column("reply", sa.LargeBinary, nullable=False),
        sa.Column("unix_time", sa.BigInteger, nullable=False),
    )
    op.create_index("ix_receipt_unix_time", "receipt", ["unix_time"])
