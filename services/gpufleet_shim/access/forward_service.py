"""Serves `ForwardService`."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import AsyncIterator

from gpufleet.shim.v1 import forward_service_pb2 as api
from gpufleet_rpc import bulk, lifecycle, streams
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_shim.access import ports
from gpufleet_shim.access.targets import Targets, Work
from gpufleet_shim.jobs.registry import Registry
from gpufleet_shim.projects.service import ProjectService

_LOOK_SECONDS = 0.25


class ForwardService:
    """Connects to the ports of the requester's work."""

    def __init__(self, targets: Targets, registry: Registry, projects: ProjectService) -> None:
        self._targets, self._registry, self._projects = targets, registry, projects

    async def WatchPorts(self, request: api.WatchPortsRequest) -> AsyncIterator[api.WatchPortsResponse]:
        work, warnings = await self._targets.find(request.target, request.requester), []
        async with self._network_of(work) as network:
            for port in request.ports:
                try:
                    await network.check(port)
                except FailedPreconditionError as error:
                    warnings.append(str(error))
        yield api.WatchPortsResponse(warnings=warnings)
        while not (ending := self._ending_of(work)):  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_SECONDS)
        yield api.WatchPortsResponse(ending=ending)

    @bulk.takes_data
    async def Forward(
        self, requests: AsyncIterator[api.ForwardRequest]
    ) -> AsyncIterator[api.ForwardResponse | bytes]:
        first = await streams.first(requests)
        async with self._network_of(await self._targets.find(first.target, first.requester)) as network:
            connection = await network.connect(first.port)
        with connection:
            # Until both sides have ended, closing resets it, so the work takes no cut stream for a whole one.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            loop, sending = asyncio.get_running_loop(), asyncio.create_task(_send(requests, connection))
            try:
                with contextlib.suppress(OSError):
                    while data := await loop.sock_recv(connection, streams.CHUNK_BYTES):
                        yield bulk.Data.of(data).SerializeToString()
                    if not sending.done() or sending.result():
                        yield api.ForwardResponse(end=True)
                    if await sending:
                        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 0, 0))
            finally:
                sending.cancel()
                await lifecycle.uninterrupted(asyncio.gather(sending, return_exceptions=True))

    def _network_of(self, work: Work) -> contextlib.AbstractAsyncContextManager[ports.Network]:
        folder = self._registry.store.folder(work.record.id) if work.record else None
        return ports.network_of(work, self._projects.host, folder)

    def _ending_of(self, work: Work) -> str:
        """Empty while it runs, which a container does also while the engine restarts it."""
        if work.record:
            record = self._registry.record(work.record.id)
            if record and not record.has_ended:
                return ""
            status = f", with status {record.exit_code}" if record and record.exit_code is not None else ""
            return f"{work.name} has ended{status}."
        assert work.container
        for container in self._projects.tracker.containers(work.container.record.project):
            if container.id == work.container.id:
                stopped = f"{work.name} has stopped, with status {container.exit_code}."
                return "" if container.is_running else stopped
        return f"{work.name} has been removed."


async def _send(requests: AsyncIterator[api.ForwardRequest | bulk.Data], connection: socket.socket) -> bool:
    """Returns False if the caller was cut off before its end, and while the work still read."""
    has_ended = False
    try:
        async for request in requests:
            await asyncio.get_running_loop().sock_sendall(connection, request.data)
            if has_ended := not isinstance(request, bulk.Data) and request.end:
                connection.shutdown(socket.SHUT_WR)
                break
    except OSError:
        has_ended = True
    finally:
        if not has_ended:
            # This wakes the reader, and tells the work nothing.
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RD)
    return has_ended
