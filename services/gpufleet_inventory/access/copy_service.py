"""Serves `CopyService`, by relaying each call to the shim that has the files."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from gpufleet.inventory.v1 import copy_service_pb2 as api
from gpufleet.shim.v1 import copy_service_pb2 as shim_api
from gpufleet_inventory.access import relaying
from gpufleet_inventory.access.targets import Targets
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.hosts import capabilities
from gpufleet_inventory.hosts.dialing import Dialer, Route
from gpufleet_inventory.scheduling.shim_calls import naming
from gpufleet_rpc import bulk, streams


class CopyService:
    """Copies out of and into the caller's work. It looks into no archive."""

    def __init__(self, targets: Targets, dialer: Dialer) -> None:
        self._targets, self._dialer = targets, dialer

    async def ReadArchive(
        self, request: api.ReadArchiveRequest, principal: Principal
    ) -> AsyncIterator[bytes]:
        host, target, _, _ = await self._targets.find(
            request.target, principal, capabilities.COPY, request.node
        )
        asked = shim_api.ReadArchiveRequest(
            target=target, requester=principal.requester, path=request.path, follow_link=request.follow_link
        )
        with naming(host):
            async with (
                self._dialer.connect(Route.to(host)) as shim,
                contextlib.aclosing(
                    shim.stream(relaying.method(shim, shim_api.DESCRIPTOR, "ReadArchive"), asked)
                ) as replies,
            ):
                async for reply in replies:
                    # The two services have the same reply.
                    yield reply.SerializeToString()

    @bulk.takes_data
    async def WriteArchive(
        self, requests: AsyncIterator[Any], principal: Principal
    ) -> AsyncIterator[api.WriteArchiveResponse]:
        first = await streams.first(requests)
        host, target, _, _ = await self._targets.find(first.target, principal, capabilities.COPY, first.node)

        async def relayed() -> AsyncIterator[shim_api.WriteArchiveRequest | bulk.Data]:
            yield shim_api.WriteArchiveRequest(
                target=target,
                requester=principal.requester,
                path=first.path,
                name=first.name,
                skip_unsafe=first.skip_unsafe,
            )
            async for request in requests:
                yield request if isinstance(request, bulk.Data) else bulk.Data.of(request.data)

        with naming(host):
            async with (
                self._dialer.connect(Route.to(host)) as shim,
                contextlib.aclosing(
                    shim.converse(relaying.method(shim, shim_api.DESCRIPTOR, "WriteArchive"), relayed())
                ) as replies,
            ):
                async for reply in replies:
                    yield api.WriteArchiveResponse(skipped=reply.skipped)
