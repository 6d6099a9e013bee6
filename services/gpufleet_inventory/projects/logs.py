"""What containers printed, from all their hosts as one stream."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from gpufleet.common.v1.container_pb2 import Container
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.project_service_pb2 import StreamLogsRequest, StreamLogsResponse
from gpufleet.shim.v1 import workload_service_pb2 as workloads
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.hosts import capabilities
from gpufleet_inventory.hosts.dialing import Dialer, Route
from gpufleet_inventory.scheduling.footprints import containers_on
from gpufleet_inventory.scheduling.shim_calls import naming
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_offers import ownership
from gpufleet_offers.ownership import Maker
from gpufleet_rpc import errors, streams
from gpufleet_rpc.errors import quoted


async def stream_logs(
    cache: InstanceCache, dialer: Dialer, request: StreamLogsRequest, principal: Principal
) -> AsyncIterator[StreamLogsResponse]:
    by_host: dict[tuple[str, str], list[Container]] = {}
    for shown in _wanted(
        [container for host in cache for container in containers_on(host)], request, principal
    ):
        by_host.setdefault((shown.instance, shown.project), []).append(shown)
    failed = 0

    async def read(host: Instance, containers: list[Container]) -> AsyncGenerator[StreamLogsResponse, None]:
        nonlocal failed
        names = {container.name for container in containers}
        services = {container.service for container in containers}
        asked = workloads.StreamLogsRequest(
            project=containers[0].project,
            services=sorted(services),
            follow=request.follow,
            tail=request.tail if request.HasField("tail") else None,
            since=request.since if request.HasField("since") else None,
            timestamps=request.timestamps,
            requester=capabilities.requester_for(host, principal.requester),
        )
        try:
            capabilities.require(host, capabilities.CONTAINERS, principal.user_name)
            if request.HasField("since") or request.timestamps:
                capabilities.require(host, capabilities.CONTROL)
            with naming(host):
                async with dialer.connect(Route.to(host)) as shim:
                    async for reply in shim.stream(shim.workloads.StreamLogs, asked):
                        if reply.log.container in names or request.project == asked.project:
                            yield StreamLogsResponse(log=reply.log)
        except errors.GpufleetError as error:
            if (failed := failed + 1) == len(by_host):
                raise
            yield StreamLogsResponse(note=f"Some logs are missing. {error}")

    logs = [read(cache.find(name), on_host) for (name, _), on_host in by_host.items()]
    async with contextlib.aclosing(streams.merged(logs)) as replies:
        async for reply in replies:
            yield reply


def _wanted(containers: list[Container], request: StreamLogsRequest, principal: Principal) -> list[Container]:
    name = request.project
    # Several people's containers may have one name, each on another host.
    named = [container for container in containers if container.name == name]
    own = [container for container in named if principal.may_touch(container.user)]
    found = [container for container in containers if container.project == name] or own or named
    if not found:
        raise errors.NotFoundError(
            f"There is no project or container named {quoted(name)}. `gpufleet ps` lists them."
        )
    ownership.check(name, (Maker(one.user, one.owner) for one in found), principal.user_name)
    services = sorted({container.service for container in found})
    for service in request.services:
        if service not in services:
            raise errors.NotFoundError(
                f"{name} has no service {quoted(service)}. It has {', '.join(services)}."
            )
    return [container for container in found if container.service in request.services or not request.services]
