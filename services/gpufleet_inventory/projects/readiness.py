"""Waits until a deployed project's containers run and are healthy, as `docker compose up --wait` does."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Sequence

from gpufleet.common.v1.container_pb2 import Container
from gpufleet.common.v1.project_pb2 import Progress, Project
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE
from gpufleet_inventory.scheduling.footprints import key_of
from gpufleet_inventory.scheduling.groups import one_offs
from gpufleet_inventory.scheduling.reasons import some_of
from gpufleet_inventory.scheduling.requests import Part
from gpufleet_inventory.scheduling.shim_calls import OnProgress
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_rpc.errors import FailedPreconditionError

# How long one without a health check must run. A container in a crash loop runs too, for a moment.
STEADY_SECONDS = 2.0
# The same once it has restarted during the wait. Docker takes a run of this length for a success.
STEADY_AFTER_RESTART_SECONDS = 10.0
# Docker takes about 25 s for so many. A service may well exit a few times while its database starts.
MOST_RESTARTS = 8
_POLL_SECONDS = 0.1


async def wait(
    cache: InstanceCache,
    project: Project,
    parts: Sequence[Part],
    seconds: float | None,
    on_progress: OnProgress,
) -> None:
    """It reads the hosts' reports, so it needs no lock and nothing of a shim. It changes nothing."""
    watch = _Watch(project, patience=seconds)
    if not (waiting := watch.not_ready(_reported(cache, project, parts))):
        return
    on_progress(Progress(note=f"Waiting for {some_of(waiting)}."))
    try:
        async with asyncio.timeout(seconds):
            while waiting:
                await asyncio.sleep(_POLL_SECONDS)
                waiting = watch.not_ready(_reported(cache, project, parts))
    except TimeoutError:
        raise _failure(project, f"after {seconds:g} s it still waits for {some_of(waiting)}") from None


def _reported(cache: InstanceCache, project: Project, parts: Sequence[Part]) -> Iterator[Container]:
    for part in (part for part in parts if part.replicas):
        host = cache.by_id(part.host.id)
        if host is None or host.status != INSTANCE_STATUS_ONLINE:
            raise _failure(project, f"{part.host.name} has stopped answering")
        reported = {key_of(one): one for one in host.usage.containers if one.project == project.name}
        for replica in part.replicas:
            if (container := reported.get(replica.key)) is None:
                raise _failure(project, f"{host.name} reports no container of {replica.name}")
            yield container


class _Watch:
    """Remembers since when each container has run."""

    def __init__(self, project: Project, patience: float | None) -> None:
        self._project, self._one_offs = project, one_offs(project)
        # A short timeout must not fail what runs well.
        self._steady = min(STEADY_SECONDS, patience / 2) if patience else STEADY_SECONDS
        self._first_counts: dict[str, int] = {}
        # By id and count of restarts.
        self._since: dict[tuple[str, int], float] = {}

    def not_ready(self, containers: Iterable[Container]) -> list[str]:
        """The names of those that may yet become ready. Raises for one that will not."""
        return [container.name for container in containers if not self._is_ready(container)]

    def _is_ready(self, container: Container) -> bool:
        if container.service in self._one_offs and container.state == "exited":
            return True
        count, now = container.restart_count, time.monotonic()
        has_restarted = count > self._first_counts.setdefault(container.id, count)
        if why := _why_never(container, has_restarted):
            raise _failure(self._project, f"{container.name} {why}")
        if container.state != "running":
            # An older shim counts no restarts.
            self._since.pop((container.id, count), None)
            return False
        if container.health:
            return container.health == "healthy"
        steady = STEADY_AFTER_RESTART_SECONDS if has_restarted else self._steady
        return now - self._since.setdefault((container.id, count), now) >= steady


def _why_never(container: Container, has_restarted: bool) -> str:
    if container.state in ("exited", "dead"):
        return f"has exited with status {container.exit_code}"
    if container.restart_count >= MOST_RESTARTS and (has_restarted or container.state == "restarting"):
        return f"keeps exiting, and has been restarted {container.restart_count} times"
    return "is unhealthy" if container.state == "running" and container.health == "unhealthy" else ""


def _failure(project: Project, why: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{project.name} is deployed, but not ready: {why}. See `gpufleet logs {project.name}`."
    )
