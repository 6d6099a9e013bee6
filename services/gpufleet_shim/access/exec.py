"""Serves `ExecService`."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from typing import Any

from gpufleet.common.v1 import execution_pb2 as pb
from gpufleet.common.v1.terminal_pb2 import Command, ProgramOutput
from gpufleet.shim.v1 import exec_service_pb2 as api
from gpufleet_rpc import lifecycle, streams
from gpufleet_rpc.errors import FailedPreconditionError, GpufleetError, InvalidArgumentError
from gpufleet_rpc.progress import BackgroundTasks, ProgressStream
from gpufleet_shim.access.targets import Targets, Work
from gpufleet_shim.jobs.consoles import Console
from gpufleet_shim.jobs.execution import Execution
from gpufleet_shim.jobs.registry import Registry
from gpufleet_shim.runtimes import log_files, programs
from gpufleet_shim.runtimes.docker import terminals
from gpufleet_shim.runtimes.docker.host import Host

_BROKEN_OFF = "The connection to the program was broken off: its input was cut, or the shim is stopping."

_Requests = AsyncIterator[api.ExecRequest] | AsyncIterator[api.AttachRequest]
_Replies = ProgressStream[ProgramOutput]


class ExecService:
    """Connects callers to new commands, and to the programs of interactive executions."""

    def __init__(self, targets: Targets, registry: Registry, host: Host) -> None:
        self._targets, self._registry, self._host = targets, registry, host
        self._tasks = BackgroundTasks("shim")

    async def aclose(self) -> None:
        """Hangs up on every program."""
        await self._tasks.cancel_all()

    async def Exec(self, requests: AsyncIterator[api.ExecRequest]) -> AsyncIterator[api.ExecResponse]:
        first = await streams.first(requests)
        _check(first.command)
        work = await self._targets.find(first.target, first.requester)

        async def run(replies: _Replies) -> None:
            async with (
                await self._guest(work, first.command) as guest,
                _feeding(requests, guest.input, replies),
            ):
                async for stderr, data in programs.paced(guest.output(), replies.drain, guest.is_running):
                    replies.send(_output(stderr, data))
                replies.send(ProgramOutput(exit_code=await guest.exit_code()))

        async with self._serving(run) as outputs:
            async for output in outputs:
                yield api.ExecResponse(output=output)

    async def Attach(self, requests: AsyncIterator[api.AttachRequest]) -> AsyncIterator[api.AttachResponse]:
        first = await streams.first(requests)
        work = await self._targets.find(first.target, first.requester)
        record = work.record or self._registry.record(
            work.container.record.execution if work.container else ""
        )
        if not (record and record.is_interactive):
            raise FailedPreconditionError(f"{work.name} is not interactive. Enter it with `gpufleet exec`.")
        execution_id, is_run = record.id, record.is_run

        async def run(replies: _Replies) -> None:
            execution = await self._started(execution_id)
            if execution and not execution.record.has_ended:
                if not execution.console:
                    raise FailedPreconditionError(f"{work.name} lost its input when the shim restarted.")
                await _talk(execution, execution.console, requests, replies)
            else:
                replies.send(ProgramOutput(connected=True))
                if not is_run:
                    async for stderr, data, _ in log_files.read_log(
                        self._registry.store.folder(execution_id)
                    ):
                        replies.send(_output(stderr, data))
                        await replies.drain()
            if (ended := self._registry.record(execution_id)) and ended.exit_code is not None:
                replies.send(ProgramOutput(exit_code=ended.exit_code))

        async with self._serving(run) as outputs:
            async for output in outputs:
                yield api.AttachResponse(output=output)

    def _serving(
        self, run: Callable[[_Replies], Coroutine[Any, Any, None]]
    ) -> contextlib.aclosing[AsyncGenerator[ProgramOutput, None]]:
        """In a task of its own, so that a hang-up is dealt with after its call has ended."""

        async def with_caller(replies: _Replies) -> None:
            replies.end_with_caller()
            await run(replies)

        return contextlib.aclosing(self._tasks.stream(with_caller, _BROKEN_OFF))

    async def _guest(
        self, work: Work, command: Command
    ) -> contextlib.AbstractAsyncContextManager[programs.Guest]:
        if work.record and work.is_process:
            execution = await self._started(work.record.id)
            if execution and not execution.record.has_ended:
                from gpufleet_shim.runtimes.process import visiting

                return visiting.guest(self._registry.store.folder(work.record.id), command)
        elif work.container and work.is_running:
            return terminals.guest(self._host.engine, work.container.id, command)
        raise FailedPreconditionError(f"{work.name} is not running.")

    async def _started(self, execution_id: str) -> Execution | None:
        """Waits for one that is being started. None if it has ended long ago."""
        if execution := self._registry.get(execution_id):
            begun = (pb.EXECUTION_STATE_RUNNING, pb.EXECUTION_STATE_ENDED)
            await execution.until(
                lambda: execution.is_over or (execution.shown and execution.shown.state in begun)
            )
        return execution


async def _talk(execution: Execution, console: Console, requests: _Requests, replies: _Replies) -> None:
    async with contextlib.AsyncExitStack() as last:
        with console.take() as output:
            last.push_async_callback(console.input.aclose)
            # After a hang-up, a program would take the end of its input for all of it.
            last.push_async_callback(execution.over.wait)
            async with _feeding(requests, console.input, replies):
                if not execution.record.is_run:
                    async for stderr, data in output:
                        replies.send(_output(stderr, data))
                        await replies.drain()
                await execution.over.wait()
    if not execution.has_ended:
        raise FailedPreconditionError(_BROKEN_OFF)


def _feeding(
    requests: _Requests, program: programs.Input, replies: _Replies
) -> contextlib.AbstractAsyncContextManager[None]:
    async def feed() -> None:
        is_whole = not program.is_open
        try:
            async for request in requests:
                if request.input.HasField("resize"):
                    await program.resize(request.input.resize)
                elif request.input.end:
                    is_whole = True
                    await program.end()
                elif not is_whole:
                    await program.write(request.input.data)
        except GpufleetError:
            is_whole = False
        if not is_whole:
            replies.hang_up()

    replies.send(ProgramOutput(connected=True))
    return lifecycle.in_background(feed())


def _check(command: Command) -> None:
    if not any(command.arguments[:1]):
        raise InvalidArgumentError("Say which command to run.")
    if any(not name or "=" in name for name in command.environment):
        raise InvalidArgumentError("The name of one of the command's variables is empty or holds `=`.")
    texts = (*command.arguments, command.directory, *command.environment, *command.environment.values())
    if any("\0" in text for text in texts):
        raise InvalidArgumentError("The command, its folder or its environment holds a NUL character.")


def _output(stderr: bool, data: bytes) -> ProgramOutput:
    return ProgramOutput(stderr=data) if stderr else ProgramOutput(stdout=data)
