"""Serves the methods of `WorkloadService` that plan and deploy a project."""

from collections.abc import AsyncIterator

from gpufleet.common.v1.project_pb2 import Progress
from gpufleet.shim.v1 import workload_service_pb2 as api
from gpufleet_rpc.progress import ProgressStream
from gpufleet_shim.projects import requirements
from gpufleet_shim.projects.plan import Part
from gpufleet_shim.projects.service import BROKEN_OFF, ProjectService
from gpufleet_shim.runtimes.docker import engine_config


class DeployService:
    """Says what an image requires, and previews, prepares and deploys projects."""

    def __init__(self, projects: ProjectService) -> None:
        self._projects = projects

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
        deployer = self._projects.deployer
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

        async for progress in self._projects.tasks.stream(apply, BROKEN_OFF):
            yield api.ApplyProjectResponse(progress=progress)

    async def GetImageRequirements(
        self, request: api.GetImageRequirementsRequest
    ) -> api.GetImageRequirementsResponse:
        return await requirements.of_image(self._projects.host, request)
