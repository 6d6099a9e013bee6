"""One change at a time for each project, which its caller cannot stop half-way by hanging up."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from gpufleet.common.v1.project_pb2 import Progress
from gpufleet.inventory.v1.project_service_pb2 import Plan
from gpufleet_rpc import logs

News = Plan | Progress
Tell = Callable[[News], None]

log = logs.logger("inventory")


class Turns:
    def __init__(self) -> None:
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._tasks: set[asyncio.Task[None]] = set()

    def lock(self, project: str) -> asyncio.Lock:
        return self._locks.setdefault(project, asyncio.Lock())

    async def take(
        self, project: str, work: Callable[[Tell], Coroutine[Any, Any, None]]
    ) -> AsyncIterator[News]:
        """A caller that hangs up while it waits for its turn starts nothing."""
        lock, news = self.lock(project), asyncio.Queue[News | None]()
        if lock.locked():
            yield Progress(note=f"Waiting for another change to {project}.")
        await lock.acquire()
        task = self.start(project, work(news.put_nowait))
        task.add_done_callback(lambda _: lock.release())
        task.add_done_callback(lambda _: news.put_nowait(None))
        while (each := await news.get()) is not None:
            yield each
        task.result()

    def start(self, project: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def finish(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                log.info("project not changed as asked", project=project, reason=str(error))

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finish)
        return task
