"""Copies through the engine, for a container that has stopped or that the shim may not enter."""

import asyncio
import contextlib
import posixpath
import tempfile
from collections.abc import AsyncIterator
from typing import BinaryIO

from gpufleet_files.copying import paths
from gpufleet_rpc import lifecycle, streams
from gpufleet_rpc.errors import (
    FailedPreconditionError,
    GpufleetError,
    NotFoundError,
    UnavailableError,
    quoted,
)
from gpufleet_shim.access import transfer_children
from gpufleet_shim.runtimes.docker.archives import Archives

# Docker neither starts, stops nor inspects a container meanwhile, so a caller may not stall for long.
STALLED_SECONDS = 60
_ENGINES_MOUNTS = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
_STALLED = f"The copy was dropped, as nothing moved for {STALLED_SECONDS} s."


async def read(
    archives: Archives, path: str, real_path: str, stack: contextlib.AsyncExitStack
) -> AsyncIterator[bytes]:
    """The engine has begun when this returns."""
    if paths.asserts_folder(path) and (status := await archives.status(real_path)) and not status.is_folder:
        raise FailedPreconditionError(f"Cannot read {quoted(path)}: Not a directory.")
    reading = await stack.enter_async_context(contextlib.AsyncExitStack())
    chunks = await reading.enter_async_context(archives.reading(real_path))
    queue = asyncio.Queue[bytes | GpufleetError](streams.CHUNK_BYTES // 2**16)

    async def fill() -> None:
        ending: bytes | GpufleetError = b""
        try:
            async with reading:
                async for chunk in chunks:
                    async with asyncio.timeout(STALLED_SECONDS):
                        await queue.put(chunk)
        except TimeoutError:
            ending = UnavailableError(_STALLED)
        except GpufleetError as error:
            ending = error
        await queue.put(ending)

    async def joined() -> AsyncIterator[bytes]:
        waiting = bytearray()
        while isinstance(chunk := await queue.get(), bytes) and chunk:
            waiting += chunk
            while len(waiting) >= streams.CHUNK_BYTES:
                yield bytes(waiting[: streams.CHUNK_BYTES])
                del waiting[: streams.CHUNK_BYTES]
        if isinstance(chunk, GpufleetError):
            raise chunk
        yield bytes(waiting)

    await stack.enter_async_context(lifecycle.in_background(fill()))
    return joined()


async def write(
    archives: Archives, path: str, name: str, skip_unsafe: bool, chunks: AsyncIterator[bytes]
) -> list[str]:
    """The engine unpacks into a hidden folder, and then links each file into its place."""
    real = await archives.real_path(archives.absolute(path))
    status = await archives.status(real)
    if status and not (status.is_folder or status.is_file):
        raise FailedPreconditionError(f"{quoted(path)} is a device, a pipe or a socket, and is not replaced.")
    folder, own_name = (real, "") if status and status.is_folder else posixpath.split(real)
    if not status and not await archives.status(folder):
        raise NotFoundError(f"Cannot write {quoted(path)}: No such file or directory.")
    staging = paths.staging_name()
    mounts = [*_ENGINES_MOUNTS, *[await archives.real_path(mount) for mount in archives.mounts]]
    with paths.explained("write", "a temporary file of the shim"):
        links = tempfile.TemporaryFile()  # noqa: SIM115
    started = transfer_children.started(
        "stage",
        None,
        [links.fileno()],
        links=links.fileno(),
        skip_unsafe=skip_unsafe,
        staging=staging,
        path=path,
        name=name,
        own_name=own_name,
        onto_folder=status.is_folder if status else None,
        # No hard link reaches into another mount.
        mounts=[posixpath.relpath(mount, folder) for mount in mounts],
        owner=await archives.owner(),
    )
    with links:
        try:
            async with started as child, child.fed(_unless_stalled(chunks)):
                await archives.write(folder, child.chunks())
                skipped = list((await child.answer())["skipped"])
            await lifecycle.uninterrupted(archives.write(folder, _chunks_of(links)))
        finally:
            await lifecycle.uninterrupted(archives.discard(folder, staging))
    return skipped


async def _unless_stalled(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    while True:
        try:
            async with asyncio.timeout(STALLED_SECONDS):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise UnavailableError(_STALLED) from None
        if chunk is None:
            return
        yield chunk


async def _chunks_of(file: BinaryIO) -> AsyncIterator[bytes]:
    file.seek(0)
    while chunk := file.read(streams.CHUNK_BYTES):
        yield chunk
