"""One change at a time for each project, which its caller cannot stop half-way by hanging up."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from gpufleet.common.v1.project_pb2 import Progress
from gpufleet.inventory.v1.project_service_pb2 import Plan
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_rpc import lifecycle, logs
from gpufleet_rpc.errors import FailedPreconditionError

News = Plan | Progress
Tell = Callable[[News], None]

_BREAK_OFF = "break off"
_CLAIM_PAUSE_SECONDS = 0.2

log = logs.logger("inventory")


class Turns:
    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._replica = store.replica
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._tasks: set[asyncio.Task[None]] = set()
        self._breakable: weakref.WeakValueDictionary[str, asyncio.Task[None]] = weakref.WeakValueDictionary()
        self._replica.on_message[_BREAK_OFF] = self._cancel

    @contextlib.asynccontextmanager
    async def holding(self, project: str, on_wait: Callable[[], None] = lambda: None) -> AsyncIterator[None]:
        lock = self._locks.setdefault(project, asyncio.Lock())
        if lock.locked():
            on_wait()
        async with lock:
            try:
                while not await self._replica.claim(project):
                    on_wait()
                    await asyncio.sleep(_CLAIM_PAUSE_SECONDS)
                await self._store.catch_up()
                yield
            finally:
                await lifecycle.uninterrupted(self._replica.unclaim(project))

    async def take(
        self, project: str, work: Callable[[Tell], Coroutine[Any, Any, None]], *, is_breakable: bool = False
    ) -> AsyncIterator[News]:
        """A caller that hangs up while it waits for its turn starts nothing."""
        news, has_begun = asyncio.Queue[News | None](), False

        @functools.cache
        def tell_of_waiting() -> None:
            news.put_nowait(Progress(note=f"Waiting for another change to {project}."))

        async def work_in_turn() -> None:
            nonlocal has_begun
            async with self.holding(project, tell_of_waiting):
                has_begun = True
                if is_breakable:
                    self._breakable[project] = task
                await work(news.put_nowait)

        task = self.start(project, work_in_turn())
        task.add_done_callback(lambda _: news.put_nowait(None))
        try:
            while (each := await news.get()) is not None:
                yield each
        finally:
            if not has_begun:
                task.cancel()
        if task.cancelled():
            raise FailedPreconditionError(f"This was broken off, as {project} is being removed.")
        task.result()

    async def break_off(self, project: str) -> None:
        """Otherwise nothing could end a deploy that waits for a long pull or a health check."""
        self._cancel(project)
        await self._replica.tell(_BREAK_OFF, project)

    def _cancel(self, project: str) -> None:
        if task := self._breakable.get(project):
            task.cancel()

    def start(self, project: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def finish(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                log.info("project not changed as asked", project=project, reason=str(error))

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finish)
        return task
