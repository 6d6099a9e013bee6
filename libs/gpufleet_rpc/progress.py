"""Runs work in a background task that streams its progress and can outlive its caller."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any, Generic, TypeVar

from gpufleet_rpc import lifecycle, logs
from gpufleet_rpc.errors import FailedPreconditionError, GpufleetError

_MOST_WAITING = 16

_Item = TypeVar("_Item")


class ProgressStream(Generic[_Item]):
    """Streams a task's progress to its caller, for as long as the caller listens."""

    def __init__(self) -> None:
        self.is_heard = True
        # None ends the stream.
        self._queue: asyncio.Queue[_Item | None] = asyncio.Queue()
        self._taken = lifecycle.Signal()
        self._task_to_cancel: asyncio.Task[Any] | None = None

    def send(self, item: _Item) -> None:
        if self.is_heard:
            self._queue.put_nowait(item)

    async def drain(self) -> None:
        """Waits until the caller has taken most of what was sent, so that a slow one fills no memory."""
        while self.is_heard and self._queue.qsize() >= _MOST_WAITING:
            await self._taken.wait()

    def end_with_caller(self) -> None:
        """From now on, the task that calls this is cancelled when the caller has hung up."""
        self._task_to_cancel = asyncio.current_task()
        if not self.is_heard:
            raise asyncio.CancelledError

    def outlive_caller(self) -> None:
        """From now on the task goes on without its caller, as it does by default."""
        self._task_to_cancel = None

    def hang_up(self, *_: object) -> None:
        self.is_heard = False
        self._taken.notify()
        if task := self._task_to_cancel:
            self._task_to_cancel = None
            task.cancel()

    def _end(self, *_: object) -> None:
        self._queue.put_nowait(None)

    async def _next(self) -> _Item | None:
        self._taken.notify()
        return await self._queue.get()


class BackgroundTasks:
    """Tracks a service's tasks that can outlive the requests that started them."""

    def __init__(self, service: str) -> None:
        self._log = logs.logger(service)
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def stream(
        self, work: Callable[[ProgressStream[_Item]], Coroutine[Any, Any, None]], if_cancelled: str
    ) -> AsyncGenerator[_Item, None]:
        """Starts the work and yields what it sends. Its error is raised here."""
        progress = ProgressStream[_Item]()
        task = self.spawn(work(progress))
        task.add_done_callback(progress._end)
        # A generator that is dropped at a `yield` is closed only when it is collected.
        if caller := asyncio.current_task():
            caller.add_done_callback(progress.hang_up)
        try:
            while (item := await progress._next()) is not None:
                yield item
        finally:
            progress.hang_up()
        if task.cancelled():
            raise FailedPreconditionError(if_cancelled)
        task.result()

    async def cancel_all(self) -> None:
        await lifecycle.cancel(*self._tasks)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, GpufleetError):
            self._log.info("work not done as asked", code=error.code, reason=str(error))
        elif error:
            self._log.error("work failed", exc_info=error)
