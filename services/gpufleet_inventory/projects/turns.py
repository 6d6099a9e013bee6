"""One change at a time for each project, which its caller cannot stop half-way by hanging up."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from gpufleet.common.v1.project_pb2 import Progress
from gpufleet.inventory.v1.project_service_pb2 import Plan
from gpufleet_rpc import logs
from gpufleet_rpc.errors import FailedPreconditionError

News = Plan | Progress
Tell = Callable[[News], None]

log = logs.logger("inventory")


class Turns:
    def __init__(self) -> None:
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._tasks: set[asyncio.Task[None]] = set()
        self._breakable: weakref.WeakValueDictionary[str, asyncio.Task[None]] = weakref.WeakValueDictionary()

    def lock(self, project: str) -> asyncio.Lock:
        return self._locks.setdefault(project, asyncio.Lock())

    async def take(
        self, project: str, work: Callable[[Tell], Coroutine[Any, Any, None]], *, is_breakable: bool = False
    ) -> AsyncIterator[News]:
        """A caller that hangs up while it waits for its turn starts nothing."""
        lock, news = self.lock(project), asyncio.Queue[News | None]()
        if lock.locked():
            yield Progress(note=f"Waiting for another change to {project}.")
        await lock.acquire()
        task = self.start(project, work(news.put_nowait))
        if is_breakable:
            self._breakable[project] = task
        task.add_done_callback(lambda _: lock.release())
        task.add_done_callback(lambda _: news.put_nowait(None))
        while (each := await news.get()) is not None:
            yield each
        if task.cancelled():
            raise FailedPreconditionError(f"This was broken off, as {project} is being removed.")
        task.result()

    def break_off(self, project: str) -> None:
        """Otherwise nothing could end a deploy that waits for a long pull or a health check."""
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
