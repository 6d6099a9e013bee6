"""Puts the parts of scheduling together, and runs their background work."""

import contextlib
from collections.abc import AsyncIterator

from gpufleet_inventory.hosts.dialing import Dialer
from gpufleet_inventory.scheduling.assignments import Assignments
from gpufleet_inventory.scheduling.dispatcher import Dispatcher
from gpufleet_inventory.scheduling.reconciler import Reconciler
from gpufleet_inventory.scheduling.scheduler import Scheduler
from gpufleet_inventory.scheduling.shim_calls import ShimCalls
from gpufleet_inventory.store.derived_index import DerivedIndex
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_offers.index import Index
from gpufleet_rpc import lifecycle
from gpufleet_rpc.progress import BackgroundTasks


class Scheduling:
    """What the services that start work share."""

    def __init__(self, store: StateStore, dialer: Dialer, offers: DerivedIndex[Index]) -> None:
        self.assignments = Assignments(store)
        self.calls = ShimCalls(store.cache, dialer)
        self.scheduler = Scheduler(store, self.assignments, offers)
        self.dispatcher = Dispatcher(store, self.scheduler, self.assignments, self.calls)
        self.tasks = BackgroundTasks("inventory")
        self._reconciler = Reconciler(store, self.assignments, self.calls)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.assignments.doubt_abandoned()
        try:
            async with lifecycle.in_background(self._reconciler.keep_reconciling()):
                yield
        finally:
            await self.tasks.cancel_all()
