"""Watches a Docker Engine: which containers and volumes it has, and when they may have changed."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.usage_pb2 import UnadoptedProject, Volume
from gpufleet_docker.engine import Json
from gpufleet_docker.errors import EngineDownError, EngineHungError
from gpufleet_rpc import lifecycle
from gpufleet_rpc.errors import GpufleetError
from gpufleet_shim.runtimes.containers import ForeignContainer, ManagedContainer, Record, Survey
from gpufleet_shim.runtimes.docker import compose, inspecting, labels, publishing, reach, resources
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.ports import Port

FIRST_RETRY_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 5.0
_EVENTS = {
    "type": ["container", "volume"],
    "event": [
        "create",
        "start",
        "die",
        "destroy",
        "rename",
        "update",
        "pause",
        "unpause",
        "health_status",
        "remove",
    ],
}


@dataclass(frozen=True)
class _Listed:
    """A container in the engine's list."""

    name: str
    state: str
    # Set if a shim made it.
    record: Record | None
    shim_id: str
    is_own: bool
    ports: tuple[Port, ...]
    # Set if Docker Compose made it.
    compose_project: str


@dataclass(frozen=True)
class _Seen:
    listed: _Listed
    own: ManagedContainer | None = None
    foreign: ForeignContainer | None = None


class Watcher:
    """Surveys the engine. It inspects only the containers that changed since the last survey."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._seen: dict[str, _Seen] = {}
        self._stale: set[str] = set()
        # The labels of each volume that a shim made.
        self._volumes: dict[str, dict[str, str]] = {}
        # The projects that Docker Compose has volumes of.
        self._compose_volumes: set[str] = set()
        self._changed = asyncio.Event()
        self._is_following = self._is_unreachable = self._info_hangs = False
        self._retry: asyncio.TimerHandle | None = None

    async def info(self) -> Json:
        """Asks what the engine can do. This alone hangs when containerd does, and surveys then repeat it."""
        try:
            info = await self._host.engine.info()
        except EngineHungError:
            self._info_hangs = True
            raise
        self._info_hangs = False
        return info

    async def survey(self, project: str | None) -> Survey:
        """Lists what the engine has. The project's containers are inspected anew."""
        try:
            if self._info_hangs:
                await self.info()
            await self._list_volumes()
            await self._list_containers(project)
        except EngineDownError as error:
            self._is_unreachable = not isinstance(error, EngineHungError)
            self._survey_later()
            raise
        self._is_unreachable = False
        survey = self._summary()
        # No event tells of a restart that fails.
        if any(container.state == "restarting" for container in survey.containers):
            self._survey_later()
        return survey

    def record_of(self, container_id: str) -> Record | None:
        """None if no survey has seen it."""
        seen = self._seen.get(container_id)
        return seen.listed.record if seen else None

    async def watch(self, on_change: Callable[[], None]) -> None:
        async with (
            lifecycle.in_background(self._follow_events()),
            lifecycle.in_background(self._host.engine.watchdog.keep_watch(self._changed.set)),
        ):
            while await self._changed.wait():
                self._changed.clear()
                on_change()

    def _survey_later(self) -> None:
        if self._retry:
            self._retry.cancel()
        # Otherwise the next stream of events asks for one when it opens.
        if self._is_following:
            self._retry = asyncio.get_running_loop().call_later(LONGEST_RETRY_SECONDS, self._changed.set)

    async def _follow_events(self) -> None:
        host, delay = self._host, FIRST_RETRY_SECONDS
        while True:
            with contextlib.suppress(GpufleetError):
                await host.engine.negotiate()
                async with host.engine.open("GET", "/events", filters=_EVENTS) as events:
                    # The engine keeps few events, so anything may have changed since the last one.
                    self._stale.update(self._seen)
                    self._is_following, host.volumes_are_stale, host.lacks_nvidia_toolkit = True, True, False
                    self._changed.set()
                    async for event in host.engine.lines(events):
                        self._take_event(event)
                        delay = FIRST_RETRY_SECONDS
            self._is_following = host.lacks_nvidia_toolkit = False
            if not self._is_unreachable:
                self._changed.set()
            await asyncio.sleep(delay)
            delay = min(2 * delay, LONGEST_RETRY_SECONDS)

    def _take_event(self, event: Json) -> None:
        subject = event.get("Actor", {}).get("ID", "")
        if event.get("Type") != "volume":
            self._stale.add(subject)
        elif labels.ANONYMOUS_VOLUME.fullmatch(subject):
            return
        else:
            self._host.volumes_are_stale = True
        self._changed.set()

    async def _list_volumes(self) -> None:
        if self._host.volumes_are_stale:
            self._host.volumes_are_stale = False
            try:
                listed = await resources.listed(self._host, resources.VOLUME)
            except BaseException:
                self._host.volumes_are_stale = True
                raise
            self._volumes = {
                name: one for name, one in listed.items() if one.keys() >= {labels.SHIM, labels.PROJECT}
            }
            # A user may put any label on an anonymous one.
            named = (one for name, one in listed.items() if not labels.ANONYMOUS_VOLUME.fullmatch(name))
            self._compose_volumes = set(filter(None, map(compose.project_of, named)))

    async def _list_containers(self, project: str | None) -> None:
        stale, self._stale = self._stale, set()
        seen = {}
        try:
            for entry in await self._host.engine.containers():
                container_id, listed = entry["Id"], self._read(entry)
                is_due = listed.is_own and listed.record is not None and listed.record.project == project
                if found := await self._see(container_id, listed, is_due or container_id in stale):
                    seen[container_id] = found
        except BaseException:
            self._stale |= stale
            raise
        self._seen = seen

    def _read(self, entry: Json) -> _Listed:
        written, known = entry.get("Labels") or {}, self._seen.get(entry["Id"])
        name = inspecting.listed_name(entry)
        # Labels never change.
        record = (
            known.listed.record if known and known.listed.name == name else labels.record_of(name, written)
        )
        shim_id = written.get(labels.SHIM, "") if record else ""
        is_own, ports = shim_id in self._host.shim_ids, publishing.of_listed(entry)
        return _Listed(
            name, entry["State"], record, shim_id, is_own, ports, compose.project_of_container(written)
        )

    async def _see(self, container_id: str, listed: _Listed, is_stale: bool) -> _Seen | None:
        known = self._seen.get(container_id)
        if known and not is_stale and known.listed == listed:
            return known
        if not listed.record and not is_stale and listed.state in ("created", "exited", "dead"):
            return _Seen(listed)
        if not (inspected := await self._host.engine.inspect(container_id)):
            return None
        managed = inspecting.managed_container(listed.record, inspected) if listed.record else None
        if managed and listed.is_own:
            return _Seen(listed, own=managed)
        # What another shim id holds stays held, as it may be restarted or adopted.
        if not (managed.holds_gpus if managed else inspected["State"]["Running"]):
            return _Seen(listed)
        # Another shim's record names the hardware itself.
        by_settings = functools.partial(self._reached, reach.settings_of(inspected))
        accelerators = listed.record.accelerators if listed.record else by_settings
        return _Seen(listed, foreign=ForeignContainer(listed.name, accelerators))

    def _reached(self, settings: Json, present: list[Accelerator]) -> list[Accelerator]:
        reached = reach.of_container(settings, present, self._host.files())
        return [accelerator for accelerator in present if accelerator.id in reached]

    def _summary(self) -> Survey:
        by_name, shim_ids = (
            sorted(self._seen.values(), key=lambda seen: seen.listed.name),
            self._host.shim_ids,
        )
        own = (seen.own for seen in by_name if seen.own)
        of_compose = {one.listed.name: name for one in by_name if (name := one.listed.compose_project)}
        return Survey(
            containers=sorted(own, key=lambda it: (it.record.project, it.record.service, it.record.replica)),
            volumes=sorted(self._own_volumes(), key=lambda volume: (volume.name, volume.project)),
            foreign=[seen.foreign for seen in by_name if seen.foreign],
            names={seen.listed.name for seen in by_name},
            unadopted=list(self._unadopted([seen.listed for seen in by_name])),
            unadopted_ids={
                key for key, seen in self._seen.items() if shim_ids.can_adopt(seen.listed.shim_id)
            },
            ports={seen.listed.name: seen.listed.ports for seen in by_name if seen.listed.ports},
            compose_containers=of_compose,
            compose_projects=self._compose_volumes.union(of_compose.values()),
        )

    def _own_volumes(self) -> Iterator[Volume]:
        """The copy of a bind that was sent ties its project to this host as a volume does."""
        for name, written in self._volumes.items():
            if written[labels.SHIM] in self._host.shim_ids:
                yield Volume(name=name, project=written[labels.PROJECT], user=written.get(labels.USER, ""))
        for project, user, name in self._host.binds.kept():
            yield Volume(name=name, project=project, user=user)

    def _unadopted(self, containers: list[_Listed]) -> Iterator[UnadoptedProject]:
        projects: dict[tuple[str, str], UnadoptedProject] = {}

        def project_of(shim_id: str, name: str) -> UnadoptedProject:
            return projects.setdefault((shim_id, name), UnadoptedProject(name=name, shim_id=shim_id))

        for listed in containers:
            if listed.record and self._host.shim_ids.can_adopt(listed.shim_id):
                project_of(listed.shim_id, listed.record.project).containers.append(listed.name)
        for name, written in sorted(self._volumes.items()):
            if self._host.shim_ids.can_adopt(written[labels.SHIM]):
                project_of(written[labels.SHIM], written[labels.PROJECT]).volumes.append(name)
        return (projects[key] for key in sorted(projects))
