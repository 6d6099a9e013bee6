"""Serves `ForwardService`, by relaying each call to the shim that runs the work."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

from gpufleet.inventory.v1 import forward_service_pb2 as api
from gpufleet.shim.v1 import forward_service_pb2 as shim_api
from gpufleet.shim.v1.forward_service_pb2_grpc import ForwardServiceStub
from gpufleet_inventory.access import relaying
from gpufleet_inventory.access.shared_connections import SharedConnections
from gpufleet_inventory.access.targets import Found, Targets
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.hosts import capabilities
from gpufleet_inventory.hosts.dialing import Dialer
from gpufleet_inventory.scheduling.shim_calls import naming
from gpufleet_rpc import bulk, streams
from gpufleet_rpc.errors import InvalidArgumentError

MAX_PORTS = 64


class ForwardService:
    """Carries connections to the ports of the caller's work."""

    def __init__(self, targets: Targets, dialer: Dialer) -> None:
        self._targets, self._connections = targets, SharedConnections(dialer)

    async def WatchPorts(
        self, request: api.WatchPortsRequest, principal: Principal
    ) -> AsyncIterator[api.WatchPortsResponse]:
        host, target, name, _ = await self._find(request.target, request.node, request.ports, principal)
        asked = shim_api.WatchPortsRequest(target=target, requester=principal.requester, ports=request.ports)
        with naming(host):
            async with (
                self._connections.connect(host) as shim,
                contextlib.aclosing(shim.stream(shim.stub(ForwardServiceStub).WatchPorts, asked)) as replies,
            ):
                async for reply in replies:
                    yield api.WatchPortsResponse(
                        name=name, instance=host.name, warnings=reply.warnings, ending=reply.ending
                    )

    @bulk.takes_data
    async def Forward(self, requests: AsyncIterator[Any], principal: Principal) -> AsyncIterator[bytes]:
        first = await streams.first(requests)
        host, target, _, _ = await self._find(first.target, first.node, [first.port], principal)

        async def relayed() -> AsyncIterator[shim_api.ForwardRequest | bulk.Data]:
            yield shim_api.ForwardRequest(target=target, requester=principal.requester, port=first.port)
            async for request in requests:
                is_data = isinstance(request, bulk.Data)
                yield request if is_data else shim_api.ForwardRequest(data=request.data, end=request.end)

        with naming(host):
            async with (
                self._connections.connect(host) as shim,
                contextlib.aclosing(
                    shim.converse(relaying.method(shim, shim_api.DESCRIPTOR, "Forward"), relayed())
                ) as replies,
            ):
                async for reply in replies:
                    # The two services have the same reply.
                    yield reply.SerializeToString()

    async def _find(self, name: str, node: int, ports: Sequence[int], principal: Principal) -> Found:
        if len(ports) > MAX_PORTS or not all(0 < port < 2**16 for port in ports):
            raise InvalidArgumentError(f"Name at most {MAX_PORTS} ports, each from 1 to 65535.")
        return await self._targets.find(name, principal, capabilities.FORWARD, node)
