"""Starts the child in `transfer_child.py`, and exchanges bytes with it."""

import asyncio
import contextlib
import json
import os
import socket
import sys
from collections.abc import AsyncIterable, AsyncIterator, Collection
from pathlib import Path
from typing import Any

import gpufleet_files
from gpufleet_rpc import errors, lifecycle, streams

# How long a child that was hung up on gets to remove what it has staged.
_LEAVING_SECONDS = 60
_BOOTSTRAP = (
    "import sys; sys.path += sys.argv[2:]; "
    "from gpufleet_shim.access.transfer_child import main; main(sys.argv[1])"
)
_PACKAGES = (str(Path(__file__).parents[2]), str(Path(gpufleet_files.__file__).parents[1]))


class Child:
    """A child that is running."""

    def __init__(self, process: asyncio.subprocess.Process, connection: socket.socket) -> None:
        self._process, self.connection = process, connection
        self._ending = asyncio.create_task(process.communicate())

    async def chunks(self) -> AsyncIterator[bytes]:
        """What it sends, and then its refusal."""
        with contextlib.suppress(ConnectionResetError):
            while chunk := await received(self.connection):
                yield chunk
        await self.answer()

    @contextlib.asynccontextmanager
    async def fed(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[None]:
        """Sends it the chunks while the block runs. Their failure is raised in place of the child's."""
        failures: list[Exception] = []

        async def feed() -> None:
            try:
                async for chunk in chunks:
                    await asyncio.get_running_loop().sock_sendall(self.connection, chunk)
            except ConnectionError:
                return
            except Exception as error:
                failures.append(error)
            finally:
                with contextlib.suppress(OSError):
                    self.connection.shutdown(socket.SHUT_WR)

        try:
            async with lifecycle.in_background(feed()):
                yield
        except errors.GpufleetError:
            if not failures:
                raise
            raise failures[0] from None

    async def answer(self) -> dict[str, Any]:
        """Waits for its end, and raises its refusal."""
        _, said = await asyncio.shield(self._ending)
        last_line = said.decode(errors="replace").strip().rpartition("\n")[2]
        if self._process.returncode:
            why = errors.printable(last_line[:200]) or "it was killed"
            raise errors.FailedPreconditionError(f"The shim's child failed: {why}.")
        answer: dict[str, Any] = json.loads(last_line)
        if "error" in answer:
            raise errors.from_code(answer["code"], answer["error"])
        return answer

    async def leave(self) -> None:
        self.connection.close()
        try:
            await asyncio.wait_for(self._ending, _LEAVING_SECONDS)
        except TimeoutError:
            self._process.kill()


@contextlib.asynccontextmanager
async def started(
    action: str, place: dict[str, Any] | None, files: Collection[int] = (), **request: object
) -> AsyncIterator[Child]:
    """The child enters `place` first. It inherits `files` under their own numbers."""
    ours, theirs = socket.socketpair()
    # Some interpreters find their own library only by this.
    environment = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    arguments = json.dumps({"action": action, "place": place, **request})
    with ours:
        with theirs:
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * streams.CHUNK_BYTES)
            ours.setblocking(False)
            try:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOTSTRAP, arguments, *_PACKAGES),
                    stdin=theirs.fileno(),
                    stdout=asyncio.subprocess.DEVNULL,
                    stderr=asyncio.subprocess.PIPE,
                    pass_fds=tuple(files),
                    cwd="/",
                    env=environment,
                    start_new_session=True,
                )
            except OSError as error:
                message = f"The shim cannot start a process: {error.strerror}."
                raise errors.FailedPreconditionError(message) from None
        child = Child(process, ours)
        try:
            yield child
        finally:
            await lifecycle.uninterrupted(child.leave())


async def received(connection: socket.socket) -> bytes:
    return await asyncio.get_running_loop().sock_recv(connection, streams.CHUNK_BYTES)
