"""The plan that a caller is shown, and may hold a later call to."""

import hashlib
from collections.abc import Iterable, Sequence

from gpufleet.common.v1.project_pb2 import Step
from gpufleet.inventory.v1.project_service_pb2 import Plan
from gpufleet_rpc.errors import FailedPreconditionError


def plan_of(steps: Sequence[Step], instances: Sequence[str], notes: Iterable[str], *also: str) -> Plan:
    """A container's state and health come and go, so they are no part of the id. `also` is."""
    effects = [
        (step.action, step.reason, each.instance, each.name, each.id, sorted(each.accelerator_ids))
        for step in steps
        for each in [step.container]
    ]
    digest = hashlib.sha256(repr((effects, instances, also)).encode())
    return Plan(id=digest.hexdigest()[:32], steps=steps, instances=instances, notes=dict.fromkeys(notes))


def check_current(plan: Plan, agreed_id: str) -> None:
    if agreed_id and agreed_id != plan.id:
        raise FailedPreconditionError(
            "The plan is outdated, as the fleet has changed since it was shown. Nothing was changed. "
            "Run the command again."
        )
