"""One `gpufleet run`: a project of one container, on the first host that takes it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from gpufleet.common.v1.project_pb2 import Progress
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.project_service_pb2 import RunContainerRequest
from gpufleet.shim.v1 import workload_service_pb2 as workloads
from gpufleet_inventory.projects import hosts
from gpufleet_inventory.projects.context import Context
from gpufleet_inventory.projects.searching import HostSearch
from gpufleet_rpc import errors, request_ids


class Run:
    def __init__(self, context: Context, request: RunContainerRequest) -> None:
        if [len(service.replicas) for service in request.project.services] != [1]:
            raise errors.InvalidArgumentError("To run a container, send one service with one replica.")
        self._context = context
        self._request = request
        self._name = request.project.name
        self._search = HostSearch(context, request.project, request.origin)
        # Set once the container is there.
        self._confirming: asyncio.Task[None] | None = None

    async def carry_out(self) -> AsyncIterator[Progress]:
        while True:
            host = await self._choose()
            try:
                async for progress in self._ask(host):
                    yield progress
            except errors.GpufleetError as error:
                if hosts.is_in_doubt(error):
                    raise errors.UnavailableError(
                        f"{error} The container may be running, so no other host was asked. "
                        f"`gpufleet down {self._name}` removes it."
                    ) from None
                await self._confirm(host)
                if self._confirming or self._name_is_in_use():
                    raise
                await self._search.refused(host, self._request.project, error)
            else:
                await self._confirm(host)
                return

    async def _choose(self) -> Instance:
        async with self._context.turns.holding(self._name):
            if self._name_is_in_use():
                raise errors.AlreadyExistsError(
                    f"The name {self._name} is in use. Choose another, or run `gpufleet down {self._name}`."
                )
            layout = await self._search.lay_out()
            [(name, host)] = layout.hosts.items()
            async with self._context.footprints.editing(self._name, host) as record:
                record.asked_replicas.append(layout.replicas[name][0].key)
        return host

    async def _ask(self, host: Instance) -> AsyncIterator[Progress]:
        """Once the container is there, asking again would repeat its output."""
        request = workloads.RunContainerRequest(
            project=self._request.project,
            owner=self._request.owner,
            blocks=host.blocks,
            detach=self._request.detach,
            request_id=request_ids.new(),
        )
        for attempts_left in reversed(range(hosts.ATTEMPTS)):
            try:
                async with contextlib.aclosing(self._context.hosts.progress(host, request)) as news:
                    async for progress in news:
                        if progress.HasField("step") and not self._confirming:
                            self._confirming = self._context.turns.start(self._name, self._confirm(host))
                        yield progress
                return
            except errors.GpufleetError as error:
                if self._confirming or not (attempts_left and hosts.is_in_doubt(error)):
                    raise
            await asyncio.sleep(hosts.PAUSE_SECONDS)

    async def _confirm(self, host: Instance) -> None:
        """From when the cache shows what came of it, the record adds nothing."""
        if await self._context.hosts.catch_up(host, self._name):
            async with self._context.footprints.editing(self._name, host) as record:
                record.ClearField("asked_replicas")

    def _name_is_in_use(self) -> bool:
        return any(each.replicas for each in self._context.footprints.of(self._name).values())
