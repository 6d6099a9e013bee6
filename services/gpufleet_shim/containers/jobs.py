"""Work that runs in a task of its own, so that it goes on when its caller hangs up."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from gpufleet.common.v1.project_pb2 import Progress
from gpufleet_rpc import lifecycle, logs
from gpufleet_rpc.errors import FailedPreconditionError, GpufleetError

_MOST_WAITING = 16

log = logs.logger("shim")


class News:
    """From a job to its caller, for as long as that listens."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[Progress | None] = asyncio.Queue()
        self._taken = lifecycle.Signal()
        self._is_heard = True

    def tell(self, progress: Progress | None) -> None:
        if self._is_heard:
            self._queue.put_nowait(progress)

    def note(self, text: str) -> None:
        self.tell(Progress(note=text))

    async def room(self) -> None:
        """A slow caller slows a container's output, rather than fill the shim's memory."""
        while self._is_heard and self._queue.qsize() >= _MOST_WAITING:
            await self._taken.wait()

    async def next(self) -> Progress | None:
        self._taken.notify()
        return await self._queue.get()

    def hang_up(self, *_: object) -> None:
        self._is_heard = False
        self._taken.notify()


class Jobs:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if error and not isinstance(error, GpufleetError):
                log.error("work on containers failed", exc_info=error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(done)
        return task

    async def run(self, work: Callable[[News], Coroutine[Any, Any, None]]) -> AsyncIterator[Progress]:
        news = News()
        task = self.spawn(work(news))
        task.add_done_callback(lambda _: news.tell(None))
        # A generator that is dropped at a `yield` is closed only when it is collected.
        if caller := asyncio.current_task():
            caller.add_done_callback(news.hang_up)
        try:
            while (progress := await news.next()) is not None:
                yield progress
        finally:
            news.hang_up()
        if task.cancelled():
            raise FailedPreconditionError(
                "It was broken off: the project was removed, or the shim is stopping."
            )
        task.result()

    async def cancel_all(self) -> None:
        await lifecycle.cancel(*self._tasks)
