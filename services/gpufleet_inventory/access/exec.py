"""Serves `ExecService`, by relaying each call to the shim that has the work."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from gpufleet.common.v1.target_pb2 import Target
from gpufleet.inventory.v1 import exec_service_pb2 as api
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.shim.v1 import exec_service_pb2 as shim_api
from gpufleet.shim.v1.exec_service_pb2_grpc import ExecServiceStub
from gpufleet_inventory.access.targets import Targets
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.hosts import capabilities
from gpufleet_inventory.hosts.dialing import Dialer, Route
from gpufleet_inventory.scheduling.shim_calls import naming
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_rpc import streams
from gpufleet_rpc.errors import FailedPreconditionError


class ExecService:
    """Finds a caller's work, and passes input and output on."""

    def __init__(self, cache: InstanceCache, targets: Targets, dialer: Dialer) -> None:
        self._cache, self._targets, self._dialer = cache, targets, dialer

    async def Exec(
        self, requests: AsyncIterator[api.ExecRequest], principal: Principal
    ) -> AsyncIterator[api.ExecResponse]:
        first = await streams.first(requests)
        found = await self._targets.find(first.target, principal, capabilities.EXEC, first.node)
        if found.target.HasField("execution_id") and not found.is_running:
            raise FailedPreconditionError(f"{found.name} has ended, so no command can run in it.")
        opening = shim_api.ExecRequest(
            target=found.target, requester=principal.requester, command=first.command
        )
        async with contextlib.aclosing(self._relay(found.host, "Exec", opening, requests)) as replies:
            async for reply in replies:
                yield api.ExecResponse(output=reply.output)

    async def Attach(
        self, requests: AsyncIterator[api.AttachRequest], principal: Principal
    ) -> AsyncIterator[api.AttachResponse]:
        first = await streams.first(requests)
        if first.instance:
            # The shim checks whose it is.
            host, target = self._cache.find(first.instance), Target(container=first.target)
            capabilities.require(host, capabilities.EXEC, principal.user_name)
        else:
            host, target, *_ = await self._targets.find(first.target, principal, capabilities.EXEC)
        opening = shim_api.AttachRequest(target=target, requester=principal.requester)
        async with contextlib.aclosing(self._relay(host, "Attach", opening, requests)) as replies:
            async for reply in replies:
                yield api.AttachResponse(output=reply.output)

    async def _relay(
        self,
        host: Instance,
        method: str,
        opening: shim_api.ExecRequest | shim_api.AttachRequest,
        requests: AsyncIterator[api.ExecRequest] | AsyncIterator[api.AttachRequest],
    ) -> AsyncGenerator[Any, None]:
        async def passed_on() -> AsyncIterator[object]:
            yield opening
            async for request in requests:
                yield type(opening)(input=request.input)

        with naming(host):
            async with self._dialer.connect(Route.to(host)) as shim:
                conversation = shim.converse(getattr(shim.stub(ExecServiceStub), method), passed_on())
                async with contextlib.aclosing(conversation) as replies:
                    async for reply in replies:
                        yield reply
