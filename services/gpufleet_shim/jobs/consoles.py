"""Ties an interactive execution to its one caller, and passes its output on as well as to its log."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from gpufleet.common.v1 import execution_pb2 as pb
from gpufleet.common.v1.job_pb2 import JobSpec
from gpufleet.common.v1.project_pb2 import Service
from gpufleet.common.v1.terminal_pb2 import TerminalSize
from gpufleet_rpc import lifecycle
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_shim.jobs.records import Record
from gpufleet_shim.runtimes import programs
from gpufleet_shim.runtimes.docker import terminals
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.runtime import Output

# How long after its start an execution waits for its caller.
ATTACH_SECONDS = 60.0
_MOST_WAITING = 16


class Console:
    """The input and the output of an execution's program. It lasts no longer than the shim."""

    def __init__(self, input: programs.Input, is_running: Callable[[], Awaitable[bool]]) -> None:
        self.input, self._is_running = input, is_running
        self.taken, self.left = asyncio.Event(), asyncio.Event()
        self._unread = collections.deque[Output]()
        self._has_ended = False
        self._changed = lifecycle.Signal()

    async def tee(self, output: AsyncIterator[Output]) -> AsyncIterator[Output]:
        """Yields the output for the log, no faster than the caller takes it."""
        try:
            async for piece in programs.paced(output, self._drain, self._is_running):
                if not self.left.is_set():
                    self._unread.append(piece)
                    self._changed.notify()
                yield piece
        finally:
            self.end()

    def end(self) -> None:
        """No more output comes. A program that could not be started has had no `tee` to say so."""
        self._has_ended = True
        self._changed.notify()

    @contextlib.contextmanager
    def take(self) -> Iterator[AsyncIterator[Output]]:
        """Gives the output from its start. Leaving the block is a hang-up."""
        if self.taken.is_set() or self.left.is_set():
            raise FailedPreconditionError("It has had its one caller. Enter it with `gpufleet exec`.")
        self.taken.set()
        try:
            yield self._output()
        finally:
            self.leave()

    def leave(self) -> None:
        self.left.set()
        self._unread.clear()
        self._changed.notify()

    async def _output(self) -> AsyncIterator[Output]:
        while self._unread or not self._has_ended:
            if self._unread:
                self._changed.notify()
                yield self._unread.popleft()
            else:
                await self._changed.wait()

    async def _drain(self) -> None:
        while len(self._unread) >= _MOST_WAITING:
            await self._changed.wait()


class _ContainerConsole(Console):
    """That of a container. The caller of a `run` gets its output in another way."""

    def __init__(self, host: Host, record: Record, container_id: str, service: Service) -> None:
        self._container, self._is_run = (
            terminals.ContainerInput(host.engine, container_id, service),
            record.is_run,
        )
        super().__init__(self._container, self._container.is_running)

    async def tee(self, output: AsyncIterator[Output]) -> AsyncIterator[Output]:
        if not self.taken.is_set():
            await self._container.set_first_size()
        async for piece in output if self._is_run else super().tee(output):
            yield piece


def of_container(host: Host, record: Record, container_id: str, service: Service) -> Console | None:
    return _ContainerConsole(host, record, container_id, service) if record.is_interactive else None


def size_of(spec: JobSpec) -> TerminalSize | None:
    """None if the job has no terminal."""
    return spec.terminal_size if spec.tty else None


def configure(service: Service, spec: JobSpec) -> None:
    """Gives a job's container the input and the terminal that the job asks for."""
    if spec.tty or spec.stdin_open:
        terminals.make_interactive(service, size_of(spec), stdin_open=spec.stdin_open)


async def end_with_caller(console: Console | None, stop: Callable[[pb.Ending.ValueType, str], None]) -> None:
    """Stops an interactive execution that has no caller. That of an earlier shim has no console."""
    if not console:
        return stop(pb.ENDING_STOPPED, "It was interactive, and lost its caller when the shim restarted.")
    try:
        await asyncio.wait_for(console.taken.wait(), ATTACH_SECONDS)
    except TimeoutError:
        console.leave()
        stop(
            pb.ENDING_STOPPED, f"It was interactive, and nobody attached within {ATTACH_SECONDS:.0f} seconds."
        )
    await console.left.wait()
    stop(pb.ENDING_STOPPED, "It was interactive, and its caller hung up.")
    return await console.input.hang_up()
