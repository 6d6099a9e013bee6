"""Finds the execution or the container that a request names, if it is the requester's."""

from dataclasses import dataclass

from gpufleet.common.v1 import execution_pb2 as pb
from gpufleet.common.v1.target_pb2 import Target
from gpufleet.common.v1.user_pb2 import Requester
from gpufleet_offers import ownership
from gpufleet_rpc.errors import NotFoundError, quoted
from gpufleet_shim.jobs import requests
from gpufleet_shim.jobs.records import Record
from gpufleet_shim.jobs.registry import Registry
from gpufleet_shim.projects.tracking import Tracker
from gpufleet_shim.runtimes.containers import ManagedContainer


@dataclass(frozen=True)
class Work:
    """A plain process has only a record, and a project's container has none."""

    # The job's id or the container's name, for messages.
    name: str
    record: Record | None
    # None for a job whose container has gone.
    container: ManagedContainer | None

    @property
    def is_process(self) -> bool:
        return self.record is not None and not self.record.image

    @property
    def is_running(self) -> bool:
        if self.record and self.is_process:
            return self.record.state == pb.EXECUTION_STATE_RUNNING
        return self.container is not None and self.container.is_running


class Targets:
    """The work on this host."""

    def __init__(self, registry: Registry, tracker: Tracker) -> None:
        self._registry, self._tracker = registry, tracker

    async def find(self, target: Target, requester: Requester) -> Work:
        if target.HasField("execution_id"):
            return await self._execution(target.execution_id, requester)
        await self._tracker.refresh()
        for container in self._tracker.containers():
            if container.name == target.container:
                ownership.check(container.name, [container.record.maker], requester.user.name)
                return Work(container.name, None, container)
        raise NotFoundError(f"This host has no container named {quoted(target.container)}.")

    async def _execution(self, execution_id: str, requester: Requester) -> Work:
        requests.check_names(execution_id)
        record = self._registry.record(execution_id)
        if not record or record.ending == pb.ENDING_UNKNOWN:
            raise NotFoundError("This host no longer keeps anything of that job.")
        name = record.job_id or record.project
        ownership.check(name, [record.maker], requester.user.name)
        if not record.image:
            return Work(name, record, None)
        await self._tracker.refresh()
        # The name of a `run` may since have been taken by other work.
        own = (one for one in self._tracker.containers(record.project) if one.record.execution == record.id)
        return Work(name, record, next(own, None))
