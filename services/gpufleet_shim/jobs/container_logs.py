"""Copies a container's output to its execution's log, and goes on from where an earlier shim stopped."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path

from gpufleet_docker.errors import EngineRefusalError
from gpufleet_shim.runtimes import log_files, log_writer
from gpufleet_shim.runtimes.containers import ManagedContainer
from gpufleet_shim.runtimes.docker import job_settings
from gpufleet_shim.runtimes.runtime import Output, Runtime

# The time of a file is from a clock that lags by a tick.
_CLOCK_SECONDS = 0.02


async def write(output: AsyncIterator[Output], folder: Path) -> None:
    """Returns when the output has ended, and is on disk."""
    writer = await asyncio.to_thread(log_files.LogWriter, folder)
    try:
        async for stderr, data in output:
            writer.write(stderr, data)
    finally:
        await asyncio.to_thread(writer.close)


async def rest_of(runtime: Runtime, container: ManagedContainer, folder: Path) -> AsyncIterator[Output]:
    """Yields what the log lacks, from Docker's own.

    That may have dropped the start of a long output, so there the place is found by time, and not by count.
    """
    written, since = Counter[bool](), 0.0
    async for piece in log_files.read_log(folder):
        written[piece.stderr] += len(piece.data)
        if piece.offset > job_settings.SURELY_LOGGED_BYTES:
            written, since = Counter(), _last_write(folder) + _CLOCK_SECONDS
            break
    try:
        async for stderr, data in runtime.logs(
            container.id, has_tty=container.has_tty, follow=True, since=since
        ):
            known = min(written[stderr], len(data))
            written[stderr] -= known
            yield stderr, data[known:]
    except EngineRefusalError as error:
        yield True, f"\n[gpufleet: the rest of the output cannot be read. {error}]\n".encode()


def _last_write(folder: Path) -> float:
    return Path(log_writer.segment_path(folder, log_writer.segment_numbers(folder)[-1])).stat().st_mtime
