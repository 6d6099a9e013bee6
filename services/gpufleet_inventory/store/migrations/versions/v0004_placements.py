"""Moves placements from the records to a table of their own."""

import sqlalchemy as sa
from alembic import op

from gpufleet.inventory.v1.allocation_service_pb2 import Placement

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    table = op.create_table(
        "placement",
        sa.Column("request_id", sa.String, primary_key=True),
        sa.Column("allocation_id", sa.String, nullable=False),
        sa.Column("unix_time", sa.BigInteger, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    for column in ("allocation_id", "unix_time"):
        op.create_index(f"ix_placement_{column}", "placement", [column])
    records = "FROM record WHERE type = 'gpufleet.inventory.v1.Placement'"
    for name, data in op.get_bind().exec_driver_sql(f"SELECT name, data {records}").all():
        placement = Placement.FromString(data)
        op.execute(table.insert().values((name, placement.allocation_id, placement.touch_time.seconds, data)))
    op.execute(f"DELETE {records}")
