"""Streams what a project's containers have printed, many lines to a message."""

import asyncio
from collections.abc import AsyncIterator

from gpufleet.common.v1.container_pb2 import LogChunk
from gpufleet.shim.v1.workload_service_pb2 import StreamLogsRequest
from gpufleet_docker.errors import EngineRefusalError
from gpufleet_rpc import lifecycle
from gpufleet_shim.runtimes.containers import ManagedContainer
from gpufleet_shim.runtimes.runtime import Runtime

# Reading pauses while this much waits to be sent.
_BATCH_BYTES = 2**18
# How long a line waits for others to share its message.
_LINGER_SECONDS = 0.02


async def of(
    runtime: Runtime, containers: list[ManagedContainer], request: StreamLogsRequest
) -> AsyncIterator[LogChunk]:
    """Yields the logs of one container after another, or of all at once if they are followed."""
    for group in [containers] if request.follow else [[container] for container in containers]:
        batch = _Batch()
        readers = {asyncio.create_task(_read(runtime, container, request, batch)) for container in group}
        for reader in readers:
            reader.add_done_callback(batch.send_now)
        try:
            while readers:
                await batch.wait_until_due()
                ended = {reader for reader in readers if reader.done()}
                for chunk in batch.take():
                    yield chunk
                for reader in ended:
                    reader.result()
                readers -= ended
        finally:
            for reader in readers:
                reader.cancel()


class _Batch:
    """Collects output for the next messages. Neighbouring pieces of one stream become one message."""

    def __init__(self) -> None:
        self._pieces: list[tuple[tuple[str, bool], bytearray]] = []
        self._size = 0
        self._due, self._taken = asyncio.Event(), lifecycle.Signal()
        self._linger: asyncio.TimerHandle | None = None

    async def add(self, container: str, stderr: bool, data: bytes) -> None:
        while self._size >= _BATCH_BYTES:
            self.send_now()
            await self._taken.wait()
        if not self._pieces:
            self._linger = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.send_now)
        if not self._pieces or self._pieces[-1][0] != (container, stderr):
            self._pieces.append(((container, stderr), bytearray()))
        self._pieces[-1][1].extend(data)
        self._size += len(data)

    def send_now(self, *_: object) -> None:
        self._due.set()

    async def wait_until_due(self) -> None:
        await self._due.wait()
        self._due.clear()

    def take(self) -> list[LogChunk]:
        pieces, self._pieces, self._size = self._pieces, [], 0
        if self._linger:
            self._linger.cancel()
        self._taken.notify()
        return [LogChunk(container=name, stderr=stderr, data=bytes(data)) for (name, stderr), data in pieces]


async def _read(
    runtime: Runtime, container: ManagedContainer, request: StreamLogsRequest, batch: _Batch
) -> None:
    try:
        async for stderr, data in runtime.logs(
            container.id,
            has_tty=container.has_tty,
            follow=request.follow,
            tail=request.tail if request.HasField("tail") else None,
            since=max(request.since.ToNanoseconds() / 1e9, 0),
            timestamps=request.timestamps,
        ):
            await batch.add(container.name, stderr, data)
    except EngineRefusalError as error:
        # One container with a log driver that cannot be read must not hide the others.
        await batch.add(container.name, True, f"{error}\n".encode())
