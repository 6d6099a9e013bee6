"""Clears the assignments that are in doubt, after a shim fell silent or an inventory was killed.

It delivers nothing. What a shim has made stays, and is found by its request id or its project's name.
"""

import asyncio
import contextlib

from gpufleet.common.v1.project_pb2 import Project
from gpufleet.inventory.v1.assignment_pb2 import OBSERVED_STATE_IN_DOUBT, Assignment
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, Instance
from gpufleet.shim.v1.workload_service_pb2 import ApplyProjectRequest
from gpufleet_inventory.scheduling.assignments import Assignments
from gpufleet_inventory.scheduling.shim_calls import ShimCalls
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_rpc import errors, lifecycle

PAUSE_SECONDS = 1.0
_AFTER_A_FAILURE_SECONDS = 10.0


class Reconciler:
    """Finds out from each host what came of an assignment, and then forgets it."""

    def __init__(self, store: StateStore, assignments: Assignments, calls: ShimCalls) -> None:
        self._store, self._assignments, self._calls = store, assignments, calls
        # By the assignment's name.
        self._inquiries: dict[str, asyncio.Task[None]] = {}

    async def keep_reconciling(self) -> None:
        """Runs until it is cancelled."""
        try:
            while True:
                await asyncio.sleep(PAUSE_SECONDS)
                # A failure of the database is logged by the store.
                with contextlib.suppress(errors.UnavailableError):
                    await self._reconcile()
        finally:
            await lifecycle.cancel(*self._inquiries.values())

    async def _reconcile(self) -> None:
        await self._assignments.doubt_abandoned()
        self._inquiries = {name: task for name, task in self._inquiries.items() if not task.done()}
        settled = []
        for assignment in self._assignments.all():
            if assignment.observed_state == OBSERVED_STATE_IN_DOUBT and self._store.replica.covers(
                assignment.instance_id
            ):
                host = self._store.cache.by_id(assignment.instance_id)
                if host is None or (host.status == INSTANCE_STATUS_ONLINE and not assignment.project):
                    settled.append(assignment)
                elif host.status == INSTANCE_STATUS_ONLINE and assignment.name not in self._inquiries:
                    self._inquiries[assignment.name] = lifecycle.spawn(self._inquire(host, assignment))
        await self._assignments.forget(settled)

    async def _inquire(self, host: Instance, assignment: Assignment) -> None:
        """A shim answers a check only when it has finished with the project, even after a long pull."""
        try:
            await self._calls.check(host, ApplyProjectRequest(project=Project(name=assignment.project)))
            if await self._calls.wait_for_report(host, assignment.project):
                await self._assignments.forget([assignment])
        except errors.GpufleetError:
            await asyncio.sleep(_AFTER_A_FAILURE_SECONDS)
