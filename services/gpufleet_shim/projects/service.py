"""Serves the container methods of `WorkloadService`."""

import asyncio
import functools
from collections.abc import AsyncIterator

from gpufleet.common.v1.project_pb2 import Progress
from gpufleet.shim.v1 import workload_service_pb2 as api
from gpufleet_accelerators.settings import Settings
from gpufleet_offers import ownership
from gpufleet_rpc import lifecycle
from gpufleet_rpc.errors import NotFoundError, quoted
from gpufleet_rpc.progress import BackgroundTasks, ProgressStream
from gpufleet_shim.devices import expiry
from gpufleet_shim.devices.allocator import Allocator
from gpufleet_shim.projects import output, requirements, restarting, running
from gpufleet_shim.projects.deploying import Deployer
from gpufleet_shim.projects.plan import Part
from gpufleet_shim.projects.tracking import Tracker
from gpufleet_shim.runtimes import shim_ids
from gpufleet_shim.runtimes.docker import engine_config
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.docker.runtime import DockerRuntime

BROKEN_OFF = "It was broken off: the project was removed, or the shim is stopping."


class ProjectService:
    """Serves the methods of `WorkloadService` that deploy and read projects, and runs and removes them."""

    def __init__(self, allocator: Allocator, settings: Settings, shim_id: str) -> None:
        self.host, self.tasks = Host(allocator, settings, shim_id), BackgroundTasks("shim")
        self.runtime = DockerRuntime(self.host)
        self.tracker = Tracker(self.host, self.runtime, self.tasks)
        self.deployer = Deployer(self.host, self.runtime, self.tracker)
        if self.host.engine_url:
            allocator.expect_foreign()

    async def keep_in_step(self) -> None:
        """Runs until it is cancelled, and then undoes the deploys that are under way."""
        allocator = self.host.allocator
        expiring = expiry.keep_ending(
            lambda: allocator.checkpoint.projects, self.deployer.expire, allocator.changed
        )
        try:
            async with (
                lifecycle.in_background(restarting.keep_restarting(self.runtime, self.tracker)),
                lifecycle.in_background(expiring),
            ):
                await (self.tracker.keep_in_step() if self.host.engine_url else asyncio.Event().wait())
        finally:
            await self.tasks.cancel_all()

    async def ApplyProject(self, request: api.ApplyProjectRequest) -> AsyncIterator[api.ApplyProjectResponse]:
        engine_config.check(request.project, request.requester.user)
        part = Part(
            request.project,
            request.owner,
            request.requester,
            request.blocks,
            frozenset(request.planned_accelerator_ids),
            is_origin=request.is_origin,
            take_over=request.take_over,
        )
        deployer = self.deployer
        work = (
            deployer.preview
            if request.validate_only
            else deployer.prepare
            if request.prepare_only
            else deployer.deploy
        )

        async def apply(progress: ProgressStream[Progress]) -> None:
            async with deployer.lock(part, progress, is_preview=work != deployer.deploy):
                await work(part, progress)

        async for progress in self.tasks.stream(apply, BROKEN_OFF):
            yield api.ApplyProjectResponse(progress=progress)

    async def run(
        self, request: api.RunContainerRequest, keeper: running.Keeper
    ) -> AsyncIterator[api.RunContainerResponse]:
        part = running.part_of(self.host, request)

        async def run(progress: ProgressStream[Progress]) -> None:
            one = running.Run(self.host, self.runtime, self.tracker, self.deployer, part, progress, keeper)
            await (one.detached() if request.detach else one.attached())

        async for progress in self.tasks.stream(run, BROKEN_OFF):
            yield api.RunContainerResponse(progress=progress)

    async def remove(self, request: api.RemoveProjectRequest) -> AsyncIterator[api.RemoveProjectResponse]:
        engine_config.check_name(request.project)
        remove = functools.partial(self.deployer.remove, request.project, request.volumes, request.requester)
        async for progress in self.tasks.stream(remove, BROKEN_OFF):
            yield api.RemoveProjectResponse(progress=progress)

    async def Adopt(self, request: api.AdoptRequest) -> api.AdoptResponse:
        shim_ids.check(request.shim_ids)
        await self.tracker.adopt(set(request.shim_ids))
        return api.AdoptResponse()

    async def GetImageRequirements(
        self, request: api.GetImageRequirementsRequest
    ) -> api.GetImageRequirementsResponse:
        return await requirements.of_image(self.host, request)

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
