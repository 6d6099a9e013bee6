"""The one path from a request to a GPU: have it planned, deliver it, and try elsewhere after a refusal."""

import asyncio
from typing import Any, Protocol

from gpufleet.inventory.v1.assignment_pb2 import DESIRED_STATE_STOPPED, Assignment
from gpufleet_inventory.scheduling.assignments import Assignments
from gpufleet_inventory.scheduling.delivery import Delivery
from gpufleet_inventory.scheduling.requests import Refusals, Request
from gpufleet_inventory.scheduling.scheduler import Scheduler
from gpufleet_inventory.scheduling.shim_calls import ShimCalls
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_inventory.store.transactions import Change
from gpufleet_rpc.errors import GpufleetError, InvalidArgumentError

# So many hosts may each lack something, such as a device or a port, that they tell at once.
MAX_QUICK_REFUSALS = 256


class RefusedError(Exception):
    """Shims have said no and changed nothing, so the request may be planned again without them."""

    def __init__(self, refusals: Refusals) -> None:
        self.refusals = refusals


class Work(Protocol):
    """What `allocate`, `run` or `deploy` gives the dispatcher."""

    # A request that is wrong is refused by every host, and a fleet may have thousands.
    max_refusals: int

    def request(self, refusals: Refusals) -> Request:
        """What to ask the planner, for the next attempt."""

    def is_wanted(self) -> bool:
        """False once the caller has given up. What no shim was asked for yet is then dropped."""

    async def carry_out(self, delivery: Delivery) -> None:
        """Delivers the parts. It raises `RefusedError` to have other hosts tried."""


class Dispatcher:
    """Sees each piece of work through, from the planner to its shims."""

    def __init__(
        self, store: StateStore, scheduler: Scheduler, assignments: Assignments, calls: ShimCalls
    ) -> None:
        self._cache, self._scheduler, self._assignments, self._calls = (
            store.cache,
            scheduler,
            assignments,
            calls,
        )
        # By the name of each assignment that is being delivered.
        self._deliveries: dict[str, tuple[Delivery, asyncio.Task[Any]]] = {}
        store.on_change.append(self._break_off_stopped)

    async def dispatch(self, work: Work) -> None:
        """Call it in a task of its own, which is cancelled if the work is dropped or stopped."""
        refusals: dict[str, GpufleetError] = {}
        costly = 0
        while True:
            delivery = await self._plan(work, dict(refusals))
            try:
                return await self._carry_out(work, delivery)
            except RefusedError as refused:
                for name, refusal in refused.refusals.items():
                    costly += not delivery.was_quick(refusal)
                    is_enough = costly > work.max_refusals or len(refusals) - costly >= MAX_QUICK_REFUSALS
                    if is_enough or name in refusals or isinstance(refusal, InvalidArgumentError):
                        raise refusal from None
                    refusals[name] = refusal

    async def _plan(self, work: Work, refusals: Refusals) -> Delivery:
        request = work.request(refusals)
        decision = await self._scheduler.assign(request, work.is_wanted)
        if decision is None:
            raise asyncio.CancelledError
        return Delivery(
            decision, request.requester, self._calls, self._assignments, self._cache, work.is_wanted
        )

    async def _carry_out(self, work: Work, delivery: Delivery) -> None:
        names, task = [part.assignment.name for part in delivery.parts], asyncio.current_task()
        assert task
        self._deliveries |= dict.fromkeys(names, (delivery, task))
        try:
            if any(_is_stopped(self._assignments.get(name)) for name in names):
                raise asyncio.CancelledError
            await work.carry_out(delivery)
        finally:
            for name in names:
                del self._deliveries[name]
            await delivery.close()

    async def _break_off_stopped(self, change: Change) -> None:
        for record in change.saved_records:
            if _is_stopped(record) and record.name in self._deliveries:
                delivery, task = self._deliveries[record.name]
                if not delivery.is_closing and not task.cancelling():
                    task.cancel()


def _is_stopped(record: object) -> bool:
    return isinstance(record, Assignment) and record.desired_state == DESIRED_STATE_STOPPED
