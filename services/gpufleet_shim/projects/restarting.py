"""Starts the containers that Docker failed to restart. Docker tries once, which at boot may be too early."""

import asyncio
import contextlib
import time

from gpufleet_docker.errors import EngineRefusalError
from gpufleet_rpc import logs
from gpufleet_rpc.errors import GpufleetError
from gpufleet_shim.projects.tracking import Tracker
from gpufleet_shim.runtimes.runtime import Runtime

FIRST_PAUSE_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 60.0
# Of the time that it has been trying for.
_PAUSE_FRACTION = 0.1

log = logs.logger("shim")


async def keep_restarting(runtime: Runtime, tracker: Tracker) -> None:
    while True:
        await tracker.refreshed.wait()
        since = time.monotonic()
        while projects := {container.record.project for container in tracker.failed_restarts()}:
            for project in sorted(projects):
                if not tracker.is_locked(project):
                    with contextlib.suppress(GpufleetError):
                        await _restart(runtime, tracker, project)
            pause = (time.monotonic() - since) * _PAUSE_FRACTION
            await asyncio.sleep(min(max(pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS))


async def _restart(runtime: Runtime, tracker: Tracker, project: str) -> None:
    async with tracker.lock(project):
        for container in sorted(
            tracker.failed_restarts(project), key=lambda container: container.record.depth
        ):
            # The engine records why it refuses, and the tracker reports that.
            with contextlib.suppress(EngineRefusalError):
                await runtime.start(container.id)
                log.info("container restarted", container=container.name)
