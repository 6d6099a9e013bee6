"""What a project's containers have printed."""

import asyncio
from collections.abc import AsyncIterator

from gpufleet.common.v1.container_pb2 import LogChunk
from gpufleet_docker.engine import Engine
from gpufleet_docker.errors import EngineRefusalError
from gpufleet_rpc.errors import GpufleetError
from gpufleet_shim.runtimes.docker.labels import ManagedContainer

_MOST_WAITING = 16


async def of(
    engine: Engine, containers: list[ManagedContainer], follow: bool, tail: int | None
) -> AsyncIterator[LogChunk]:
    streams = [_chunks(engine, each, follow, tail) for each in containers]
    for stream in [_merged(streams)] if follow else streams:
        async for chunk in stream:
            yield chunk


async def _chunks(
    engine: Engine, container: ManagedContainer, follow: bool, tail: int | None
) -> AsyncIterator[LogChunk]:
    try:
        async for stderr, data in engine.logs(
            container.id, has_tty=container.has_tty, follow=follow, tail=tail
        ):
            yield LogChunk(container=container.name, stderr=stderr, data=data)
    except EngineRefusalError as error:
        # One container with a log driver that cannot be read must not hide the others.
        yield LogChunk(container=container.name, stderr=True, data=f"{error}\n".encode())


async def _merged(streams: list[AsyncIterator[LogChunk]]) -> AsyncIterator[LogChunk]:
    queue: asyncio.Queue[LogChunk | GpufleetError | None] = asyncio.Queue(_MOST_WAITING)

    async def pour(stream: AsyncIterator[LogChunk]) -> None:
        try:
            async for chunk in stream:
                await queue.put(chunk)
        except GpufleetError as error:
            await queue.put(error)
        await queue.put(None)

    tasks = [asyncio.create_task(pour(each)) for each in streams]
    try:
        for _ in tasks:
            while (item := await queue.get()) is not None:
                if isinstance(item, GpufleetError):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()
