"""Waits until a deployed project's containers run and are healthy, as `docker compose up --wait` does."""

import asyncio
from collections.abc import Iterator, Sequence

from gpufleet.common.v1.container_pb2 import Container
from gpufleet.common.v1.project_pb2 import CONDITION_COMPLETED, Progress, Project
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE
from gpufleet_inventory.scheduling.footprints import key_of
from gpufleet_inventory.scheduling.reasons import some_of
from gpufleet_inventory.scheduling.requests import Part
from gpufleet_inventory.scheduling.shim_calls import OnProgress
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_rpc.errors import FailedPreconditionError


async def wait(
    cache: InstanceCache,
    project: Project,
    parts: Sequence[Part],
    seconds: float | None,
    on_progress: OnProgress,
) -> None:
    """It reads the hosts' reports, so it needs no lock and nothing of a shim. It changes nothing."""
    if not (waiting := list(_not_ready(cache, project, parts))):
        return
    on_progress(Progress(note=f"Waiting for {some_of(waiting)}."))
    try:
        async with asyncio.timeout(seconds):
            while waiting:
                await cache.changed.wait()
                waiting = list(_not_ready(cache, project, parts))
    except TimeoutError:
        raise _failure(project, f"after {seconds:g} s it still waits for {some_of(waiting)}") from None


def _not_ready(cache: InstanceCache, project: Project, parts: Sequence[Part]) -> Iterator[str]:
    """The names of the containers that may yet become ready. Raises for one that will not."""
    dependencies = (one for service in project.services for one in service.dependencies)
    one_offs = {one.service for one in dependencies if one.condition == CONDITION_COMPLETED}
    for part in (part for part in parts if part.replicas):
        host = cache.by_id(part.host.id)
        if host is None or host.status != INSTANCE_STATUS_ONLINE:
            raise _failure(project, f"{part.host.name} has stopped answering")
        reported = {key_of(one): one for one in host.usage.containers if one.project == project.name}
        for replica in part.replicas:
            if (container := reported.get(replica.key)) is None:
                raise _failure(project, f"{host.name} reports no container of {replica.name}")
            if container.service in one_offs and container.state == "exited":
                continue
            if why := _why_never(container):
                raise _failure(project, f"{container.name} {why}")
            if container.state != "running" or container.health == "starting":
                yield container.name


def _why_never(container: Container) -> str:
    if container.state in ("exited", "dead"):
        return f"has exited with status {container.exit_code}"
    return "is unhealthy" if container.state == "running" and container.health == "unhealthy" else ""


def _failure(project: Project, why: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{project.name} is deployed, but not ready: {why}. See `gpufleet logs {project.name}`."
    )
