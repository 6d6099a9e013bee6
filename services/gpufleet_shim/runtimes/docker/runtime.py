"""Implements `Runtime` with a Docker Engine."""

import asyncio
import contextlib
import dataclasses
import json
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable

from gpufleet_docker import engine, transport
from gpufleet_shim.runtimes.containers import ManagedContainer, Record, Settings, Survey
from gpufleet_shim.runtimes.docker import inspecting
from gpufleet_shim.runtimes.docker.engine_kind import EngineInfo
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.docker.suspensions import Suspensions
from gpufleet_shim.runtimes.docker.watching import Watcher
from gpufleet_shim.runtimes.runtime import Output, Until

_LATE_EVENT_SECONDS = 1.0


class DockerRuntime:
    """Controls the containers of the host's engine. `Runtime` says what each method does."""

    def __init__(self, host: Host) -> None:
        self._host, self._watcher = host, Watcher(host)
        self._stopping = weakref.WeakValueDictionary[tuple[str, int | None], asyncio.Lock]()
        self._suspensions = Suspensions(host.folder / "suspended")

    async def info(self) -> EngineInfo:
        """Asks what the engine can do, which a `Spec` depends on."""
        return EngineInfo(await self._watcher.info())

    async def survey(self, project: str | None) -> Survey:
        # A pin that is made during the survey may have a container that the survey has missed.
        settled = self._host.paths.settled_pins()
        survey = await self._watcher.survey(project)
        await self._host.paths.unpin_unused(settled, [container.record for container in survey.containers])
        return dataclasses.replace(survey, containers=list(map(self._suspensions.shown, survey.containers)))

    async def watch(self, on_change: Callable[[], None]) -> None:
        await self._watcher.watch(on_change)

    async def inspect(self, container_id: str, record: Record) -> ManagedContainer | None:
        inspected = await self._host.engine.inspect(container_id)
        return inspecting.managed_container(record, inspected) if inspected else None

    async def ran_out_of_memory(self, container: ManagedContainer) -> bool:
        if container.is_oom_killed or not (container.may_have_run_out_of_memory and container.end_time):
            return container.is_oom_killed
        # containerd may tell Docker of the kill after the exit, and then only an event has it.
        return await self._host.engine.has_event(
            container.id, "oom", container.start_time, container.end_time + _LATE_EVENT_SECONDS
        )

    async def start(self, container_id: str) -> None:
        await self._pin(container_id)
        await self._host.engine.start(container_id)
        if policy := self._suspensions.policies.get(container_id):
            await self.update(container_id, policy)
            await self._suspensions.forget([container_id])

    async def restart(self, container_id: str, grace_seconds: int | None = None) -> None:
        await self._pin(container_id)
        await self._host.engine.restart(container_id, grace_seconds)

    async def _pin(self, container_id: str) -> None:
        if record := self._watcher.record_of(container_id):
            await self._host.paths.pin(record)

    async def suspend(self, container: ManagedContainer, grace_seconds: int | None = None) -> None:
        if container.has_restart_policy:
            await self._suspensions.keep(container)
            await self.clear_restart_policy(container.id)
        await self.stop(container.id, grace_seconds)

    async def stop(self, container_id: str, grace_seconds: int | None = None) -> None:
        # Each call sends a signal, and many programs take a second one as an order to quit without saving.
        async with self._stopping.setdefault((container_id, grace_seconds), asyncio.Lock()):
            await self._host.engine.stop(container_id, grace_seconds)

    async def remove(self, container_id: str, *, volumes: bool = False) -> None:
        await self._host.engine.remove(container_id, volumes=volumes)
        await self._suspensions.forget([container_id])

    async def rename(self, container_id: str, name: str) -> None:
        await self._host.engine.call("POST", f"/containers/{container_id}/rename", name=name)

    async def update(self, container_id: str, settings: Settings) -> None:
        await self._host.engine.update(container_id, settings)

    async def clear_restart_policy(self, container_id: str) -> None:
        await self.update(container_id, {"RestartPolicy": {"Name": "no"}})

    @contextlib.asynccontextmanager
    async def attach(self, container_id: str, *, has_tty: bool) -> AsyncIterator[AsyncIterator[Output]]:
        path = f"/containers/{container_id}/attach"
        async with self._host.engine.open("POST", path, stream=True, stdout=True, stderr=True) as response:
            yield engine.output(response, has_tty)

    @contextlib.asynccontextmanager
    async def expect_exit(
        self, container_id: str, until: Until = "removed"
    ) -> AsyncIterator[Callable[[], Awaitable[int]]]:
        path = f"/containers/{container_id}/wait"
        async with self._host.engine.open("POST", path, condition=until) as response:

            async def exit_code() -> int:
                with transport.failures_explained(self._host.engine.url):
                    return int(json.loads(await response.read())["StatusCode"])

            yield exit_code

    def logs(
        self,
        container_id: str,
        *,
        has_tty: bool,
        follow: bool = False,
        tail: int | None = None,
        since: float = 0,
        timestamps: bool = False,
    ) -> AsyncIterator[Output]:
        return self._host.engine.logs(
            container_id, has_tty=has_tty, follow=follow, tail=tail, since=since, timestamps=timestamps
        )
