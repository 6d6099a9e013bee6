"""One `gpufleet down`: every host that can be reached removes its part."""

import asyncio
import contextlib
from collections.abc import Iterator

from gpufleet.common.v1.project_pb2 import ACTION_REMOVE, Step
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE
from gpufleet.inventory.v1.project_service_pb2 import Plan, RemoveProjectRequest
from gpufleet.shim.v1 import workload_service_pb2 as workloads
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.hosts import capabilities
from gpufleet_inventory.projects import plans
from gpufleet_inventory.projects.context import Context, Updates
from gpufleet_inventory.scheduling.footprints import Footprint, how_to_adopt, makers_of
from gpufleet_inventory.scheduling.shim_calls import is_silence
from gpufleet_offers import ownership
from gpufleet_rpc import errors, lifecycle, logs

_STOP_PAUSE_SECONDS = 0.1
_STOP_SECONDS = 5.0
_MOST_TOLD = 2

log = logs.logger("inventory")


class Removal:
    """One RemoveProject call."""

    def __init__(self, context: Context, request: RemoveProjectRequest, principal: Principal) -> None:
        self._principal = principal
        self._context, self._request, self._name = context, request, request.project
        self._only_id = context.cache.find(request.instance).id if request.instance else ""

    def plan(self) -> Plan:
        """Raises if the project is not the caller's to remove."""
        ownership.check(self._name, makers_of(self._footprints()), self._principal.user_name)
        concerned = self._concerned()
        steps = [
            Step(action=ACTION_REMOVE, container=c) for footprint in concerned for c in footprint.containers
        ]
        notes = [note for footprint in self._footprints() for note in self._notes(footprint)]
        if not self._principal.user and (whose := ownership.named(m for m in makers_of(concerned) if m.user)):
            notes.insert(0, f"{self._name} belongs to {whose}.")
        volumes = [name for one in concerned for name in sorted(one.volumes) if self._request.volumes]
        hosts = [footprint.host.name for footprint in concerned]
        return plans.plan_of(steps, hosts, notes or self._about_namesakes(steps), *volumes)

    async def carry_out(self, updates: Updates) -> None:
        async with contextlib.AsyncExitStack() as stack:
            async with lifecycle.in_background(self._keep_stopping()):
                await stack.enter_async_context(self._context.locks.holding(self._name, updates))
                await self._wait_for_runs()
            updates.send(self.plan())
            failures = await asyncio.gather(
                *(self._remove(footprint, updates) for footprint in self._concerned())
            )
        if told := list(filter(None, failures)):
            raise errors.FailedPreconditionError(
                f"Not all of {self._name} was removed. {' '.join(told[:_MOST_TOLD])}"
            )

    async def _keep_stopping(self) -> None:
        """Otherwise nothing could end a deploy that waits for a long pull or a health check."""
        while True:
            with contextlib.suppress(errors.UnavailableError):
                await self._context.assignments.stop(self._name, self._only_id, self._principal)
            await asyncio.sleep(_STOP_PAUSE_SECONDS)

    async def _wait_for_runs(self) -> None:
        """A run takes no lock. It must have stopped, or its request could reach the shim after this one."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                while self._context.assignments.in_flight(self._name, self._only_id):  # noqa: ASYNC110
                    await asyncio.sleep(_STOP_PAUSE_SECONDS)

    def _footprints(self) -> list[Footprint]:
        return [
            one for one in self._context.footprints(self._name).values() if self._only_id in ("", one.host.id)
        ]

    def _concerned(self) -> list[Footprint]:
        return [
            one for one in self._footprints() if one.replicas or one.is_unadopted or self._request.volumes
        ]

    def _notes(self, footprint: Footprint) -> Iterator[str]:
        name = footprint.host.name
        # A host's copy of a local bind is named by its path, and no volume's name starts so.
        copies = {volume for volume in footprint.volumes if not volume[:1].isalnum()}
        volumes = ", ".join(sorted(footprint.volumes - copies))
        recorded = self._context.anchors.get(self._name, footprint.host).anchored_replicas
        if footprint.is_unadopted:
            yield how_to_adopt(self._name, footprint.host)
        elif self._request.volumes:
            if volumes:
                yield f"On {name}, these volumes are deleted with their data: {volumes}."
            if copies:
                yield (
                    f"On {name}, the copies of {', '.join(map(errors.quoted, sorted(copies)))} are deleted, "
                    "with what containers wrote there. Your own files stay."
                )
        elif footprint.volumes or recorded:
            yield f"Its volumes stay on {name}, and a deploy goes back there. `--volumes` ends that."

    def _about_namesakes(self, steps: list[Step]) -> list[str]:
        containers = (container for host in self._context.cache for container in host.usage.containers)
        namesake = (
            None
            if steps
            else next((one for one in containers if one.name == self._name != one.project), None)
        )
        return [f"{namesake.name} is a container of the project {namesake.project}."] if namesake else []

    async def _remove(self, footprint: Footprint, updates: Updates) -> str | None:
        """Returns why it could not be removed."""
        host, volumes = footprint.host, self._request.volumes
        try:
            capabilities.require(host, capabilities.CONTAINERS, self._principal.user_name)
            if footprint.is_unadopted:
                return how_to_adopt(self._name, host)
            requester = capabilities.requester_for(host, self._principal.requester)
            request = workloads.RemoveProjectRequest(project=self._name, volumes=volumes, requester=requester)
            await self._context.calls.remove(host, request, updates.send)
            await self._context.assignments.forget(footprint.assignments)
            if volumes:
                await self._context.anchors.set(self._name, host, (), ())
        except errors.GpufleetError as error:
            is_dead = host.status != INSTANCE_STATUS_ONLINE or is_silence(error)
            return (
                f"{error} Run this again later.{f' {capabilities.if_gone_for_good(host)}' if is_dead else ''}"
            )
        log.info("project removed", project=self._name, instance=host.name, volumes=volumes)
        return None
