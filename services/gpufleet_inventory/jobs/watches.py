"""Lets callers wait for jobs to change."""

import asyncio
import contextlib
from collections.abc import Collection, Iterator

from gpufleet.inventory.v1.queue_pb2 import JobRecord
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_inventory.store.transactions import Change


class JobWatch:
    """Collects the latest record of each job of some submissions, as they change."""

    def __init__(self) -> None:
        self._changed: dict[str, JobRecord] = {}
        self._has_news = asyncio.Event()

    def add(self, job: JobRecord) -> None:
        self._changed[job.id] = job
        self._has_news.set()

    async def changes(self, seconds: float | None = None) -> list[JobRecord]:
        """Those since the last call. It waits for one, at most so long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._has_news.wait()
        self._has_news.clear()
        changed, self._changed = self._changed, {}
        return list(changed.values())


class JobWatches:
    """Hands each stored change to the watches that it concerns."""

    def __init__(self, store: StateStore) -> None:
        self._by_number: dict[int, set[JobWatch]] = {}
        store.on_change.append(self._take_in)

    @contextlib.contextmanager
    def watching(self, numbers: Collection[int]) -> Iterator[JobWatch]:
        watch = JobWatch()
        for number in set(numbers):
            self._by_number.setdefault(number, set()).add(watch)
        try:
            yield watch
        finally:
            for number in set(numbers):
                self._by_number[number].remove(watch)
                if not self._by_number[number]:
                    del self._by_number[number]

    async def _take_in(self, change: Change) -> None:
        for job in change.queue.jobs:
            for watch in self._by_number.get(job.number, ()):
                watch.add(job)
