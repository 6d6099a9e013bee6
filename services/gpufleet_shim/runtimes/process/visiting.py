"""Implements `Guest` for a plain job, whose supervisor starts the command. `guests.py` has the protocol."""

import asyncio
import contextlib
import marshal
import socket
from collections.abc import AsyncIterator
from pathlib import Path

from gpufleet.common.v1.terminal_pb2 import Command
from gpufleet_rpc import lifecycle
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_shim.runtimes import programs
from gpufleet_shim.runtimes.process import records
from gpufleet_shim.runtimes.process.guests import HANG_UP_SECONDS
from gpufleet_shim.runtimes.process.stdio import Stdio
from gpufleet_shim.runtimes.runtime import Output

_ENDING = "The job is ending, or can start no more processes."
# A program that is hung up on may still print as it goes.
_LINGER_SECONDS = 1.0
# What reads the input even after SIGKILL was due has left the command's group.
_READER_SECONDS = 2 * HANG_UP_SECONDS


@contextlib.asynccontextmanager
async def guest(folder: Path, command: Command) -> AsyncIterator[programs.Guest]:
    """Starts a command as one more process of the job. It is hung up on if it outlasts the block."""
    variables = {name.encode(): value.encode() for name, value in command.environment.items()}
    asked = [word.encode() for word in command.arguments], variables, command.directory.encode()
    async with contextlib.AsyncExitStack() as stack:
        try:
            size = command.terminal if command.HasField("terminal") else None
            stdio = stack.enter_context(contextlib.closing(Stdio(size, stdin_open=command.stdin_open)))
            ours, theirs = map(stack.enter_context, socket.socketpair())
            knocking = asyncio.to_thread(records.send_to_supervisor, folder, [theirs.fileno(), *stdio.theirs])
            await lifecycle.uninterrupted(knocking)
            theirs.close()
            stdio.handed_over()
            ours.setblocking(False)
            await asyncio.get_running_loop().sock_sendall(ours, marshal.dumps(asked))
            ours.shutdown(socket.SHUT_WR)
        except FileNotFoundError:
            raise FailedPreconditionError(
                "The job was started by an older shim, so no command can join it."
            ) from None
        except ConnectionError:
            raise FailedPreconditionError(_ENDING) from None
        except OSError as error:
            raise FailedPreconditionError(f"The shim cannot start a command: {error}.") from None
        started = _Guest(stdio, ours)
        try:
            yield started
        finally:
            if not started.status.done():
                ours.shutdown(socket.SHUT_RDWR)
                await stdio.hang_up()
                await asyncio.wait([started.status])
                await asyncio.sleep(_LINGER_SECONDS)
                # It would take the end of its input for all of it.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stdio.until_unread(), _READER_SECONDS)


class _Guest:
    def __init__(self, stdio: Stdio, connection: socket.socket) -> None:
        self.input = stdio
        self.status = asyncio.create_task(_status(connection))

    def output(self) -> AsyncIterator[Output]:
        return self.input.output(self.status)

    async def is_running(self) -> bool:
        """What it has left unread can wait."""
        return True

    async def exit_code(self) -> int:
        if not (status := await asyncio.shield(self.status)):
            raise FailedPreconditionError(_ENDING)
        return status[0]


async def _status(connection: socket.socket) -> bytes:
    with contextlib.suppress(ConnectionError):
        return await asyncio.get_running_loop().sock_recv(connection, 1)
    return b""
