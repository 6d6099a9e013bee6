"""One deploy or removal of each project at a time, across all replicas."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncIterator

from gpufleet.common.v1.project_pb2 import Progress
from gpufleet.inventory.v1.project_service_pb2 import Plan
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_rpc import lifecycle
from gpufleet_rpc.progress import ProgressStream

_CLAIM_PAUSE_SECONDS = 0.2


class ProjectLocks:
    """A lock for each project's name."""

    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def holding(self, project: str, updates: ProgressStream[Plan | Progress]) -> AsyncIterator[None]:
        """A caller that hangs up while it waits for the lock starts nothing."""

        @functools.cache
        def tell_of_waiting() -> None:
            updates.send(Progress(note=f"Waiting for another change to {project}."))

        updates.end_with_caller()
        lock = self._locks.setdefault(project, asyncio.Lock())
        if lock.locked():
            tell_of_waiting()
        async with lock:
            try:
                while not await self._store.replica.claim(project):
                    tell_of_waiting()
                    await asyncio.sleep(_CLAIM_PAUSE_SECONDS)
                await self._store.catch_up()
                updates.outlive_caller()
                yield
            finally:
                await lifecycle.uninterrupted(self._store.replica.unclaim(project))
