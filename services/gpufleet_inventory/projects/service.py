"""The inventory's ProjectService. A request holds secrets, so none is stored, logged or sent back."""

from collections.abc import AsyncIterator

from gpufleet.inventory.v1 import project_service_pb2 as api
from gpufleet_inventory.auth.intents import Intents
from gpufleet_inventory.hosts.dialing import Dialer
from gpufleet_inventory.projects import checking, plans
from gpufleet_inventory.projects.context import Context
from gpufleet_inventory.projects.deploying import Deploy
from gpufleet_inventory.projects.footprints import Footprints, containers_on
from gpufleet_inventory.projects.hosts import Hosts
from gpufleet_inventory.projects.logs import stream_logs
from gpufleet_inventory.projects.removing import Removal
from gpufleet_inventory.projects.running import Run
from gpufleet_inventory.projects.turns import Turns
from gpufleet_inventory.scheduling.placing import Placer
from gpufleet_inventory.store.event_kinds import Kind
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_rpc import paging
from gpufleet_rpc.handlers import Reply

_DEPLOY_KINDS = (Kind.GPUS_TAKEN, Kind.GPUS_RETURNED)


class Projects:
    def __init__(self, store: StateStore, placer: Placer, dialer: Dialer, intents: Intents) -> None:
        hosts = Hosts(store.cache, dialer)
        self._context = Context(store.cache, placer, Footprints(store), hosts, Turns(store))
        self._intents = intents

    async def ListContainers(self, request: api.ListContainersRequest) -> Reply:
        by_place = {
            f"{each.project} {each.service} {each.replica:010} {each.instance} {each.id}": each
            for host in self._context.cache
            for each in containers_on(host, request.project)
        }
        containers, token = paging.page(by_place, request)
        return api.ListContainersResponse(containers=containers, next_page_token=token)

    async def DeployProject(self, request: api.DeployProjectRequest) -> AsyncIterator[Reply]:
        checking.check_project(request.project, request.owner)
        deploy, reply = Deploy(self._context, request), api.DeployProjectResponse
        name, kinds = request.project.name, () if request.validate_only else _DEPLOY_KINDS
        async with self._intents.during(name, *kinds):
            async for news in self._context.turns.take(name, deploy.carry_out, is_breakable=True):
                yield reply(plan=news) if isinstance(news, api.Plan) else reply(progress=news)

    async def RunContainer(self, request: api.RunContainerRequest) -> AsyncIterator[Reply]:
        checking.check_project(request.project, request.owner)
        async with self._intents.during(request.project.name, Kind.GPUS_TAKEN):
            async for progress in Run(self._context, request).carry_out():
                yield api.RunContainerResponse(progress=progress)

    async def RemoveProject(self, request: api.RemoveProjectRequest) -> AsyncIterator[Reply]:
        checking.check_name(request.project)
        removal, reply = Removal(self._context, request), api.RemoveProjectResponse
        plan = removal.plan()
        plans.check_current(plan, request.plan_id)
        if request.validate_only:
            yield reply(plan=plan)
            return
        await self._context.turns.break_off(request.project)
        async with self._intents.during(request.project, Kind.GPUS_RETURNED):
            async for news in self._context.turns.take(request.project, removal.carry_out):
                yield reply(plan=news) if isinstance(news, api.Plan) else reply(progress=news)

    def StreamLogs(self, request: api.StreamLogsRequest) -> AsyncIterator[Reply]:
        return stream_logs(self._context, request)
