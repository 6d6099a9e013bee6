"""Converts placements to receipts, and the replicas that shims were asked for to assignments."""

import sqlalchemy as sa
from alembic import op

from gpufleet.inventory.v1.allocation_service_pb2 import Placement
from gpufleet.inventory.v1.assignment_pb2 import DESIRED_STATE_RUNNING, OBSERVED_STATE_IN_DOUBT, Assignment
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.project_service_pb2 import ProjectPlacement

revision = "0005"
down_revision = "0004"

_RECORD = sa.table("record", sa.column("type"), sa.column("name"), sa.column("data", sa.LargeBinary))
_RECEIPT = sa.table(
    "receipt",
    *map(sa.column, ("request_id", "request_type", "allocation_id")),
    sa.column("unix_time", sa.BigInteger),
    *(sa.column(name, sa.LargeBinary) for name in ("request", "reply")),
)


def upgrade() -> None:
    op.add_column("receipt", sa.Column("allocation_id", sa.String, nullable=True))
    op.create_index("ix_receipt_allocation_id", "receipt", ["allocation_id"])
    _move_placements(op.get_bind())
    op.drop_table("placement")
    _move_asked_replicas(op.get_bind())


def _move_placements(database: sa.Connection) -> None:
    receipts = []
    for unix_time, data in database.exec_driver_sql("SELECT unix_time, data FROM placement").all():
        placement = Placement.FromString(data)
        assignment = Assignment(name=placement.allocation_id, instance_id=placement.instance_id)
        receipts.append(
            {
                "request_id": f"allocate\t{placement.name}",
                "request_type": placement.request.DESCRIPTOR.full_name,
                "allocation_id": placement.allocation_id,
                "unix_time": unix_time,
                "request": placement.request.SerializeToString(),
                "reply": assignment.SerializeToString(),
            }
        )
    if receipts:
        database.execute(_RECEIPT.insert(), receipts)


def _move_asked_replicas(database: sa.Connection) -> None:
    is_placement = _RECORD.c.type == ProjectPlacement.DESCRIPTOR.full_name
    placements = map(
        ProjectPlacement.FromString, database.scalars(sa.select(_RECORD.c.data).where(is_placement))
    )
    asked = [placement for placement in placements if any(host.asked_replicas for host in placement.hosts)]
    rows = database.exec_driver_sql("SELECT data FROM instance").scalars().all() if asked else []
    id_by_shim = {instance.shim_id: instance.id for instance in map(Instance.FromString, rows)}
    for placement in asked:
        for host in placement.hosts:
            if host.asked_replicas and host.shim_id in id_by_shim:
                assignment = Assignment(
                    name=f"{placement.name}/{host.shim_id}",
                    instance_id=id_by_shim[host.shim_id],
                    project=placement.name,
                    replicas=host.asked_replicas,
                    desired_state=DESIRED_STATE_RUNNING,
                    observed_state=OBSERVED_STATE_IN_DOUBT,
                )
                _insert(database, assignment)
            host.ClearField("asked_replicas")
        database.execute(_RECORD.delete().where(is_placement, _RECORD.c.name == placement.name))
        if kept := [host for host in placement.hosts if host.anchored_replicas or host.volumes]:
            _insert(database, ProjectPlacement(name=placement.name, hosts=kept))


def _insert(database: sa.Connection, record: Assignment | ProjectPlacement) -> None:
    row = {"type": record.DESCRIPTOR.full_name, "name": record.name, "data": record.SerializeToString()}
    database.execute(_RECORD.insert(), row)
