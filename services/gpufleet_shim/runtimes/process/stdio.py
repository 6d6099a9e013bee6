"""The pipes or the terminal between the shim and a plain process that a caller talks to."""

import asyncio
import os
import select
import termios
from collections.abc import AsyncIterator, Collection
from typing import Any

from gpufleet.common.v1.terminal_pb2 import TerminalSize
from gpufleet_shim.runtimes import programs
from gpufleet_shim.runtimes.runtime import Output

_READ_BYTES = 2**16
# What a program leaves unread fits in these. What it leaves running may print for ever.
_LAST_READS = 256
# Erases a whole character of UTF-8. Python names it from version 3.13.
_IUTF8 = 0o40000


class Stdio:
    """Implements `Input`, and reads the output. With a size it is a terminal."""

    def __init__(self, size: TerminalSize | None, *, stdin_open: bool) -> None:
        self.is_open, self._has_tty = stdin_open, size is not None
        self._loop = asyncio.get_running_loop()
        self._files: set[int] = set()
        self._waits: set[asyncio.Event] = set()
        try:
            # The program's standard input, output and error, and whether each of ours is standard error.
            self.theirs, self._input, self._outputs = self._pipes() if size is None else self._terminal(size)
        except OSError:
            self.close()
            raise
        for file in (self._input, *self._outputs):
            os.set_blocking(file, False)
        if not (stdin_open or self._has_tty):
            self._close([self._input])

    def handed_over(self) -> None:
        """Call it once another process has `theirs`."""
        self._close(self.theirs)

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest and self.is_open and self._input in self._files:
            try:
                rest = rest[os.write(self._input, rest) :]
            except BlockingIOError:
                await self._until_ready([self._input], to_write=True)
            except OSError:
                return

    async def end(self) -> None:
        if not self._has_tty:
            self._close([self._input])

    async def resize(self, size: TerminalSize) -> None:
        if self._has_tty and self._input in self._files:
            termios.tcsetwinsize(self._input, programs.sides(size))

    async def hang_up(self) -> None:
        if self._has_tty:
            self.close()

    async def until_unread(self) -> None:
        """Waits until no process is left that could read the input."""
        watch = select.poll()
        watch.register(self._input, 0)
        while self._input in self._files and not watch.poll(0):
            await self._until_ready([self._input])

    async def aclose(self) -> None:
        await self.end()

    async def output(self, exit: "asyncio.Future[Any]") -> AsyncIterator[Output]:
        """Does not wait for the pipes to close, as the program may leave others that have them."""
        exit.add_done_callback(self._wake)
        unended, reads_left = set(self._outputs), _LAST_READS
        while (unended := unended & self._files) and reads_left:
            had_exited, pieces = exit.done(), []
            for file in list(unended):
                if data := _read(file):
                    pieces.append((self._outputs[file], data))
                elif data is not None:
                    unended.remove(file)
            for piece in pieces:
                yield piece
            if had_exited:
                reads_left = reads_left - 1 if pieces else 0
            elif unended and not exit.done():
                await self._until_ready(unended & self._files)

    def close(self) -> None:
        self._close(self._files)

    def _pipes(self) -> tuple[list[int], int, dict[int, bool]]:
        (stdin, feed), (out, stdout), (errors, stderr) = (self._own(os.pipe()) for _ in range(3))
        return [stdin, stdout, stderr], feed, {out: False, errors: True}

    def _terminal(self, size: TerminalSize) -> tuple[list[int], int, dict[int, bool]]:
        ours, theirs = self._own(os.openpty())
        os.fchmod(theirs, 0o600)
        modes = termios.tcgetattr(theirs)
        modes[0] |= _IUTF8
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
        termios.tcsetwinsize(ours, programs.sides(size))
        return [theirs] * 3, ours, {ours: False}

    def _own(self, pair: tuple[int, int]) -> tuple[int, int]:
        self._files.update(pair)
        return pair

    async def _until_ready(self, files: Collection[int], *, to_write: bool = False) -> None:
        """It also returns at the program's exit, and when a file is closed."""
        loop, is_ready = self._loop, asyncio.Event()
        add, remove = (
            (loop.add_writer, loop.remove_writer) if to_write else (loop.add_reader, loop.remove_reader)
        )
        for file in files:
            add(file, is_ready.set)
        self._waits.add(is_ready)
        try:
            await (is_ready.wait() if files else asyncio.sleep(0))
        finally:
            self._waits.discard(is_ready)
            # The number of one that was closed may be another's by now.
            for file in self._files.intersection(files):
                remove(file)

    def _wake(self, *_: object) -> None:
        for wait in self._waits:
            wait.set()

    def _close(self, files: Collection[int]) -> None:
        for file in self._files.intersection(files):
            self._files.remove(file)
            self._loop.remove_reader(file)
            self._loop.remove_writer(file)
            os.close(file)
        self._wake()


def _read(file: int) -> bytes | None:
    """None if nothing has come yet. A terminal ends with an error."""
    try:
        return os.read(file, _READ_BYTES)
    except BlockingIOError:
        return None
    except OSError:
        return b""
