"""One `gpufleet down`: every host that can be reached removes its part."""

import asyncio
from collections.abc import Iterator

from gpufleet.common.v1.project_pb2 import ACTION_REMOVE, Step
from gpufleet.inventory.v1.project_service_pb2 import Plan, RemoveProjectRequest
from gpufleet.shim.v1 import workload_service_pb2 as workloads
from gpufleet_inventory.projects import plans
from gpufleet_inventory.projects.context import Context
from gpufleet_inventory.projects.fitting import require_engine
from gpufleet_inventory.projects.footprints import Footprint
from gpufleet_inventory.projects.turns import Tell
from gpufleet_rpc import errors, logs

log = logs.logger("inventory")


class Removal:
    def __init__(self, context: Context, request: RemoveProjectRequest) -> None:
        self._context = context
        self._request = request

    def plan(self) -> Plan:
        footprints, concerned = self._context.footprints.of(self._request.project).values(), self._concerned()
        steps = [Step(action=ACTION_REMOVE, container=c) for each in concerned for c in each.containers]
        notes = [note for each in footprints for note in self._notes(each)] or self._about_namesakes(steps)
        volumes = [name for each in concerned for name in each.record.volumes if self._request.volumes]
        return plans.plan_of(steps, [each.host.name for each in concerned], notes, *volumes)

    async def carry_out(self, tell: Tell) -> None:
        tell(self.plan())
        failures = await asyncio.gather(*(self._remove(each, tell) for each in self._concerned()))
        if told := [str(failure) for failure in failures if failure]:
            raise errors.FailedPreconditionError(
                f"Not all of {self._request.project} was removed. {' '.join(told[:3])} Run this again later."
            )

    def _concerned(self) -> list[Footprint]:
        footprints = self._context.footprints.of(self._request.project).values()
        return [each for each in footprints if each.replicas or self._request.volumes]

    def _notes(self, footprint: Footprint) -> Iterator[str]:
        name, volumes = footprint.host.name, ", ".join(footprint.record.volumes)
        if self._request.volumes and volumes:
            yield f"On {name}, these volumes are deleted with their data: {volumes}."
        elif footprint.record.anchored_replicas and not self._request.volumes:
            yield f"Its volumes stay on {name}, and a deploy goes back there. `--volumes` ends that."

    def _about_namesakes(self, steps: list[Step]) -> list[str]:
        containers = (each for host in self._context.cache for each in host.usage.containers)
        namesake = None if steps else next((c for c in containers if c.name == self._request.project), None)
        return [f"{namesake.name} is a container of the project {namesake.project}."] if namesake else []

    async def _remove(self, footprint: Footprint, tell: Tell) -> errors.GpufleetError | None:
        host, project, volumes = footprint.host, self._request.project, self._request.volumes
        try:
            require_engine(host)
            request = workloads.RemoveProjectRequest(project=project, volumes=volumes)
            await self._context.hosts.insist(host, request, tell)
            await self._context.hosts.catch_up(host, project)
            async with self._context.footprints.editing(project, host) as record:
                del record.asked_replicas[:]
                if volumes:
                    del record.anchored_replicas[:], record.volumes[:]
        except errors.GpufleetError as error:
            return error
        log.info("project removed", project=project, instance=host.name, volumes=volumes)
        return None
