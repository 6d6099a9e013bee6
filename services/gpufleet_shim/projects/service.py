"""Keeps the host's projects in step with its engine, and serves the methods that only read or adopt them."""

import asyncio
import functools
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from gpufleet.shim.v1 import workload_service_pb2 as api
from gpufleet_accelerators.settings import Settings
from gpufleet_offers import ownership
from gpufleet_rpc import lifecycle
from gpufleet_rpc.errors import NotFoundError, quoted
from gpufleet_rpc.progress import BackgroundTasks
from gpufleet_shim.devices import expiry
from gpufleet_shim.devices.allocator import Allocator
from gpufleet_shim.projects import output, restarting
from gpufleet_shim.projects.tracking import Tracker
from gpufleet_shim.runtimes import shim_ids
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.docker.runtime import DockerRuntime

if TYPE_CHECKING:
    from gpufleet_shim.projects.deploying import Deployer

BROKEN_OFF = "It was broken off: the project was removed, or the shim is stopping."


class ProjectService:
    """Has the engine, the projects on it, and the tasks that change them."""

    def __init__(self, allocator: Allocator, settings: Settings, shim_id: str) -> None:
        self.host, self.tasks = Host(allocator, settings, shim_id), BackgroundTasks("shim")
        self.runtime = DockerRuntime(self.host)
        self.tracker = Tracker(self.host, self.runtime, self.tasks)
        if self.host.engine_url:
            allocator.expect_foreign()

    @functools.cached_property
    def deployer(self) -> "Deployer":
        from gpufleet_shim.projects.deploying import Deployer

        return Deployer(self.host, self.runtime, self.tracker)

    async def keep_in_step(self) -> None:
        """Runs until it is cancelled, and then undoes the deploys that are under way."""
        allocator = self.host.allocator
        expiring = expiry.keep_ending(lambda: allocator.checkpoint.projects, self._expire, allocator.changed)
        try:
            async with (
                lifecycle.in_background(restarting.keep_restarting(self.runtime, self.tracker)),
                lifecycle.in_background(expiring),
            ):
                await (self.tracker.keep_in_step() if self.host.engine_url else asyncio.Event().wait())
        finally:
            await self.tasks.cancel_all()

    async def _expire(self, project: str) -> None:
        await self.deployer.expire(project)

    async def Adopt(self, request: api.AdoptRequest) -> api.AdoptResponse:
        shim_ids.check(request.shim_ids)
        await self.tracker.adopt(set(request.shim_ids))
        return api.AdoptResponse()

    async def StreamLogs(self, request: api.StreamLogsRequest) -> AsyncIterator[api.StreamLogsResponse]:
        await self.tracker.refresh()
        containers = self.tracker.containers(request.project)
        if not containers:
            raise NotFoundError(f"This host has no container of the project {quoted(request.project)}.")
        makers = (container.record.maker for container in containers)
        ownership.check(request.project, makers, request.requester.user.name)
        chosen = [
            container
            for container in containers
            if not request.services or container.record.service in request.services
        ]
        async for chunk in output.of(self.runtime, chosen, request):
            yield api.StreamLogsResponse(log=chunk)
