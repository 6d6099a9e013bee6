"""Puts away the containers of executions that have ended."""

from collections.abc import Callable

from gpufleet_rpc.errors import GpufleetError
from gpufleet_shim.jobs.results import Results
from gpufleet_shim.projects.service import ProjectService
from gpufleet_shim.runtimes.docker import engine_config, resources


async def keep_sweeping(
    projects: ProjectService, results: Results, is_supervised: Callable[[str], bool]
) -> None:
    """Puts away the containers that executions have left, as when the shim or Docker died at their end."""
    tracker = projects.tracker
    while True:
        await tracker.refreshed.wait()
        for container in tracker.containers():
            project, execution_id = container.record.project, container.record.execution
            is_left = execution_id and not (container.is_running or is_supervised(execution_id))
            if is_left and not tracker.is_locked(project):
                try:
                    async with tracker.lock(project):
                        await put_away(projects, results, project, execution_id)
                except GpufleetError:
                    break


async def put_away(
    projects: ProjectService, results: Results | None, project: str, execution_id: str
) -> None:
    """Keeps or removes the execution's container. Call it with the project lock."""
    for container in projects.tracker.containers(project):
        if container.record.execution == execution_id:
            if not (results and await results.keep_container(container)):
                await projects.runtime.remove(container.id, volumes=True)
            if set(container.networks).difference(engine_config.BUILT_IN_NETWORKS):
                await resources.remove(projects.host, project, resources.NETWORK)
