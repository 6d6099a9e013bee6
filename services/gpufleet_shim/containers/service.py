"""The container methods of `WorkloadService`."""

import asyncio
from collections.abc import AsyncIterator

from gpufleet.shim.v1 import workload_service_pb2 as api
from gpufleet_accelerators.settings import Settings
from gpufleet_rpc import lifecycle
from gpufleet_rpc.errors import NotFoundError, quoted
from gpufleet_shim.containers import output, projects, requirements, restarting, running
from gpufleet_shim.containers.deploying import Deployer
from gpufleet_shim.containers.host import Host
from gpufleet_shim.containers.jobs import Jobs, News
from gpufleet_shim.containers.plan import Order
from gpufleet_shim.containers.tracking import Tracker
from gpufleet_shim.holds import Holds


class Containers:
    def __init__(self, holds: Holds, settings: Settings, shim_id: str) -> None:
        self._host, self._jobs = Host(holds, settings, shim_id), Jobs()
        self._tracker = Tracker(self._host, self._jobs)
        self._deployer = Deployer(self._host, self._tracker)
        if self._host.engine_url:
            holds.expect_report()

    async def keep_in_step(self) -> None:
        """Runs until it is cancelled, and then undoes the deploys that are under way."""
        try:
            async with lifecycle.in_background(restarting.keep_restarting(self._host, self._tracker)):
                await (self._tracker.keep_in_step() if self._host.engine_url else asyncio.Event().wait())
        finally:
            await self._jobs.cancel_all()

    async def ApplyProject(self, request: api.ApplyProjectRequest) -> AsyncIterator[api.ApplyProjectResponse]:
        projects.check(request.project)
        order = Order(request.project, request.owner, request.blocks)

        async def apply(news: News) -> None:
            async with self._deployer.turn(order.project.name, news):
                await (self._deployer.preview if request.validate_only else self._deployer.deploy)(
                    order, news
                )

        async for progress in self._jobs.run(apply):
            yield api.ApplyProjectResponse(progress=progress)

    async def RunContainer(self, request: api.RunContainerRequest) -> AsyncIterator[api.RunContainerResponse]:
        order = running.order_of(self._host, request)

        async def run(news: News) -> None:
            one = running.Run(self._host, self._tracker, self._deployer, order, news)
            await (one.detached() if request.detach else one.attached())

        async for progress in self._jobs.run(run):
            yield api.RunContainerResponse(progress=progress)

    async def RemoveProject(
        self, request: api.RemoveProjectRequest
    ) -> AsyncIterator[api.RemoveProjectResponse]:
        projects.check_name(request.project)
        async for progress in self._jobs.run(
            lambda news: self._deployer.remove(request.project, request.volumes, news)
        ):
            yield api.RemoveProjectResponse(progress=progress)

    async def GetImageRequirements(
        self, request: api.GetImageRequirementsRequest
    ) -> api.GetImageRequirementsResponse:
        return await requirements.of_image(self._host.engine, request)

    async def StreamLogs(self, request: api.StreamLogsRequest) -> AsyncIterator[api.StreamLogsResponse]:
        await self._tracker.refresh()
        containers = self._tracker.containers(request.project)
        if not containers:
            raise NotFoundError(f"This host has no container of the project {quoted(request.project)}.")
        chosen = [
            each for each in containers if not request.services or each.record.service in request.services
        ]
        tail = request.tail if request.HasField("tail") else None
        async for chunk in output.of(self._host.engine, chosen, request.follow, tail):
            yield api.StreamLogsResponse(log=chunk)
