"""The protocols through which a caller talks to a program, in a container or in a plain job."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Protocol

from gpufleet.common.v1.terminal_pb2 import TerminalSize
from gpufleet_rpc.errors import GpufleetError
from gpufleet_shim.runtimes.runtime import Output

# How long a reader may take nothing, and the runtime may then take to say that the program still runs.
# Together they are well under the 2 seconds after which Docker drops what is unread.
_STALL_SECONDS, _ANSWER_SECONDS = 0.3, 1.0
# More than the runtime buffers of a program's output.
_TAIL_BYTES = 8 * 2**20
_MOST_UNREAD_BYTES = 8 * _TAIL_BYTES
_LARGEST_SIDE = 2**16 - 1


class Input(Protocol):
    """The standard input and the terminal of a program. What it no longer takes is dropped."""

    @property
    def is_open(self) -> bool:
        """Whether it reads what a caller sends."""

    async def write(self, data: bytes) -> None:
        """Waits until the program has room for it."""

    async def end(self) -> None:
        """Closes its standard input, unless that is a terminal."""

    async def resize(self, size: TerminalSize) -> None:
        """Does nothing without a terminal."""

    async def hang_up(self) -> None:
        """Sends SIGHUP, if it has a terminal."""

    async def aclose(self) -> None:
        """Lets go of it. Call it when no other method runs."""


class Guest(Protocol):
    """A command that was started inside running work."""

    @property
    def input(self) -> Input:
        """Its standard input and its terminal."""

    def output(self) -> AsyncIterator[Output]:
        """Yields what it prints until it has exited. It is held up while that is unread."""

    async def is_running(self) -> bool:
        """May take long while its runtime waits for the last of its output to be read."""

    async def exit_code(self) -> int:
        """Call it after the end of its output."""


def sides(size: TerminalSize) -> tuple[int, int]:
    """The rows and the columns, as far as a terminal can have them."""
    return min(size.rows, _LARGEST_SIDE), min(size.columns, _LARGEST_SIDE)


async def paced(
    output: AsyncIterator[Output],
    drain: Callable[[], Awaitable[None]],
    is_running: Callable[[], Awaitable[bool]],
) -> AsyncGenerator[Output, None]:
    """Yields the output at the pace of a reader that `drain` waits for, as long as the program runs.

    Docker cannot finish a program whose output is unread, so the last of it is yielded at once.
    """
    unread = allowed = 0
    async for piece in output:
        yield piece
        unread += len(piece[1])
        while unread > allowed:
            if await _is_drained(drain):
                unread = allowed = 0
            elif allowed < _MOST_UNREAD_BYTES and not await _says_so(is_running):
                allowed += _TAIL_BYTES


async def _is_drained(drain: Callable[[], Awaitable[None]]) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_STALL_SECONDS):
            await drain()
            return True
    return False


async def _says_so(is_running: Callable[[], Awaitable[bool]]) -> bool:
    """Docker answers nothing about a program that it is trying to finish."""
    with contextlib.suppress(TimeoutError, GpufleetError):
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await is_running()
    return False
