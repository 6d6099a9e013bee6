"""`gpufleet pull`: a service's image is pulled where it runs, or else where a deploy would put it."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from gpufleet.common.v1.project_pb2 import Progress, Project, Service
from gpufleet.inventory.v1.project_service_pb2 import PullImagesRequest
from gpufleet.shim.v1 import workload_service_pb2 as workloads
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.hosts import capabilities
from gpufleet_inventory.hosts.dialing import Dialer, Route
from gpufleet_inventory.projects import control, validation
from gpufleet_inventory.projects.context import Context
from gpufleet_inventory.scheduling.delivery import Delivery
from gpufleet_inventory.scheduling.footprints import check_name_is_free
from gpufleet_inventory.scheduling.requests import ProjectRequest, Refusals
from gpufleet_inventory.scheduling.shim_calls import naming, progress_on
from gpufleet_rpc import errors, request_ids, streams
from gpufleet_rpc.errors import quoted

# By instance name.
_Places = dict[str, list[Service]]


async def pull(
    context: Context, dialer: Dialer, request: PullImagesRequest, principal: Principal
) -> AsyncGenerator[Progress, None]:
    failures: list[errors.GpufleetError] = []

    async def on_host(name: str, services: list[Service]) -> AsyncGenerator[Progress, None]:
        host = context.cache.find(name)
        part = Project(name=request.project.name, services=services, credentials=request.project.credentials)
        asked = workloads.PullImagesRequest(project=part, requester=principal.requester)
        try:
            capabilities.require(host, capabilities.CONTROL, principal.user_name)
            with naming(host):
                async with dialer.connect(Route.to(host)) as shim:
                    async for progress in progress_on(host, shim.stream(shim.workloads.PullImages, asked)):
                        yield progress
        except errors.GpufleetError as failure:
            failures.append(failure)

    find = _as_described if request.project.services else _as_deployed
    places = await find(context, request, principal)
    pulls = [on_host(name, services) for name, services in places.items() if services]
    async with contextlib.aclosing(streams.merged(pulls)) as news:
        async for progress in news:
            yield progress
    if failures:
        raise failures[0]


async def _as_deployed(context: Context, request: PullImagesRequest, principal: Principal) -> _Places:
    validation.check_name(request.project.name)
    return {
        footprint.host.name: [
            Service(name=container.service, image=container.image)
            for container in footprint.containers
            if container.service in request.services or not request.services
        ]
        for footprint in control.deployed(context, request.project.name, list(request.services), principal)
    }


async def _as_described(context: Context, request: PullImagesRequest, principal: Principal) -> _Places:
    project = request.project
    validation.check_project(project, "", principal)
    described = {service.name: service for service in project.services}
    for name in request.services:
        if name not in described:
            raise errors.NotFoundError(
                f"{project.name} has no service {quoted(name)}. It has {', '.join(described)}."
            )
    wanted = set(request.services or described)
    footprints = context.footprints(project.name)
    check_name_is_free(project.name, footprints.values(), principal.user_name)
    present = {name: {one.service for one in footprint.containers} for name, footprint in footprints.items()}
    if wanted.difference(*present.values()):
        planning = _Planning(request, principal)
        await context.dispatcher.dispatch(planning)
        present = planning.services
    return {host: [described[name] for name in sorted(names & wanted)] for host, names in present.items()}


@dataclass
class _Planning:
    """Asks the planner where a deploy would go, and asks no shim."""

    asked: PullImagesRequest
    principal: Principal
    # By instance name.
    services: dict[str, set[str]] = field(default_factory=dict)
    max_refusals: int = 0

    def request(self, refusals: Refusals) -> ProjectRequest:
        return ProjectRequest(
            request_ids.new(),
            self.asked.project,
            self.principal.owner(""),
            self.asked.origin,
            is_dry_run=True,
            requester=self.principal.requester,
        )

    def is_wanted(self) -> bool:
        return True

    async def carry_out(self, delivery: Delivery) -> None:
        self.services = {
            part.host.name: {one.service.name for one in part.replicas} for part in delivery.parts
        }
