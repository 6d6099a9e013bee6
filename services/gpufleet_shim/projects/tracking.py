"""Keeps the holds, and what the shim reports, in step with the engine."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from gpufleet.common.v1.problem_pb2 import Problem
from gpufleet.common.v1.usage_pb2 import HOLDER_KIND_CONTAINER, Holder, Usage
from gpufleet_docker.engine import Json
from gpufleet_docker.errors import EngineDownError, EngineHungError
from gpufleet_rpc import lifecycle, logs
from gpufleet_rpc.errors import GpufleetError
from gpufleet_rpc.progress import BackgroundTasks
from gpufleet_shim.projects import journal, problems
from gpufleet_shim.projects.stops import Stops
from gpufleet_shim.runtimes.docker import labels, reach
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.docker.labels import ManagedContainer

FIRST_RETRY_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 5.0
_EVENTS = {
    "type": ["container"],
    "event": ["create", "start", "die", "destroy", "rename", "update", "pause", "unpause", "health_status"],
}

log = logs.logger("shim")


@dataclass(frozen=True)
class _Seen:
    # Its name and state in the engine's list.
    name: str
    state: str
    own: ManagedContainer | None = None
    # Of someone else's running container, the settings that lead to accelerators.
    foreign: Json | None = None
    # In their place, if another shim made it: that names the hardware itself.
    neighbour: labels.Record | None = None


@dataclass(frozen=True)
class Report:
    """What the shim reports of its runtime. Each refresh makes a new one."""

    # Only the fields about containers.
    usage: Usage
    problems: list[Problem]


class Tracker:
    """Follows the runtime's containers, and reconciles the projects' holds with them."""

    def __init__(self, host: Host, tasks: BackgroundTasks) -> None:
        self._host, self._allocator, self._tasks = host, host.allocator, tasks
        self.refreshed = lifecycle.Signal()
        self.report = Report(Usage(containers_unknown=bool(host.engine_url)), [])
        self._seen: dict[str, _Seen] = {}
        self._stops = Stops(host.folder / "stopped")
        self._stale: set[str] = set()
        self._looking = asyncio.Lock()
        self._due = asyncio.Event()
        self._outage: EngineDownError | None = None
        self._is_following = self._has_listed = self._info_hangs = False
        self._retry: asyncio.TimerHandle | None = None
        self._locks: dict[str, asyncio.Lock] = {}
        self._lock_users: Counter[str] = Counter()

    def containers(self, project: str | None = None) -> list[ManagedContainer]:
        own = (each.own for each in self._seen.values() if each.own)
        found = (each for each in own if project in (None, each.record.project))
        return sorted(found, key=lambda each: (each.record.project, each.record.service, each.record.replica))

    def failed_restarts(self, project: str | None = None) -> list[ManagedContainer]:
        """The containers that should run, and that Docker could not start."""
        failed = (each for each in self.containers(project) if each.is_down and each.error)
        return [
            each
            for each in failed
            if each not in self._stops and not each.strays(self._allocator.accelerators)
        ]

    def other_names(self, project: str) -> set[str]:
        return {each.name for each in self._seen.values()} - {each.name for each in self.containers(project)}

    async def engine_info(self) -> Json:
        """It alone hangs when containerd does. Each refresh then asks again, until it is answered."""
        try:
            info = await self._host.engine.info()
        except EngineHungError as error:
            self._info_hangs, self._outage = True, error
            self._report()
            self._refresh_later()
            raise
        self._info_hangs = False
        return info

    def is_busy(self, project: str) -> bool:
        return project in self._locks

    @contextlib.asynccontextmanager
    async def lock(self, project: str) -> AsyncIterator[None]:
        """Sole use of a project. Its holds are the caller's to change, and are squared afterwards."""
        lock = self._locks.setdefault(project, asyncio.Lock())
        self._lock_users[project] += 1
        try:
            async with lock:
                await self.commit_or_rollback(project)
                try:
                    yield
                finally:
                    with contextlib.suppress(EngineDownError):
                        await self.commit_or_rollback(project)
        finally:
            self._lock_users[project] -= 1
            if not self._lock_users[project]:
                del self._lock_users[project], self._locks[project]

    async def commit_or_rollback(self, project: str) -> list[str]:
        """In the project's turn: ends its deploy, and squares its holds. Returns what could not be done."""
        failures = []
        if project in journal.pending(self._host):
            await self.refresh(project)
            failures = await journal.commit_or_rollback(self._host, project, self.containers(project))
        await self.refresh(project)
        # The engine may finish making a container after the deploy that asked for it was undone.
        if never_started := [each for each in self.containers(project) if each.state == "created"]:
            for each in never_started:
                await self._host.engine.remove(each.id, volumes=True)
            await self.refresh(project)
        return failures

    async def refresh(self, locked: str | None = None) -> None:
        await self._allocator.ready()
        async with self._looking:
            try:
                if self._info_hangs:
                    await self.engine_info()
                await self._look(locked)
                self._outage = None
                await self._reconcile_holds(locked)
            except EngineDownError as error:
                self._outage = error
                self._refresh_later()
                raise
            finally:
                self._report()
                self.refreshed.notify()

    async def keep_in_step(self) -> None:
        await self._allocator.ready()
        async with (
            lifecycle.in_background(self._follow_events()),
            lifecycle.in_background(self._follow_hardware()),
            lifecycle.in_background(self._host.engine.watchdog.keep_watch(self._due.set)),
        ):
            while True:
                await self._due.wait()
                self._due.clear()
                try:
                    await self.refresh()
                    for project in self._untidy_projects():
                        self._tasks.spawn(self._tidy(project))
                    # No event tells of a restart that fails.
                    if any(each.state == "restarting" for each in self.containers()):
                        self._refresh_later()
                except Exception as error:
                    self._try_later(error)

    def _try_later(self, error: Exception) -> None:
        if not isinstance(error, EngineDownError):
            log.warning("cannot square the holds with Docker", exc_info=error)
        self._refresh_later()

    def _refresh_later(self) -> None:
        """Without a stream of events, the next one that opens does this."""
        if self._retry:
            self._retry.cancel()
        if self._is_following:
            self._retry = asyncio.get_running_loop().call_later(LONGEST_RETRY_SECONDS, self._due.set)

    async def _follow_events(self) -> None:
        engine, delay = self._host.engine, FIRST_RETRY_SECONDS
        while True:
            with contextlib.suppress(GpufleetError):
                await engine.negotiate()
                async with engine.open("GET", "/events", filters=_EVENTS) as events:
                    # The engine keeps few events, so anything may have changed since the last one.
                    self._stale.update(self._seen)
                    self._is_following, self._host.lacks_nvidia_toolkit = True, False
                    self._due.set()
                    async for event in engine.lines(events):
                        self._stale.add(event.get("Actor", {}).get("ID", ""))
                        self._due.set()
                        delay = FIRST_RETRY_SECONDS
            self._is_following = self._host.lacks_nvidia_toolkit = False
            if not self._outage or isinstance(self._outage, EngineHungError):
                self._due.set()
            await asyncio.sleep(delay)
            delay = min(2 * delay, LONGEST_RETRY_SECONDS)

    async def _follow_hardware(self) -> None:
        known = self._allocator.accelerators
        while True:
            await self._allocator.changed.wait()
            if known != (known := self._allocator.accelerators):
                self._due.set()

    def _untidy_projects(self) -> set[str]:
        never_started = {each.record.project for each in self.containers() if each.state == "created"}
        return (journal.pending(self._host) | never_started) - self._locks.keys()

    async def _tidy(self, project: str) -> None:
        try:
            async with self.lock(project):
                pass
        except GpufleetError as error:
            self._try_later(error)

    async def _look(self, locked: str | None) -> None:
        stale, self._stale = self._stale, set()
        try:
            listed = await self._host.engine.containers()
            seen = {each["Id"]: await self._see(each, each["Id"] in stale, locked) for each in listed}
        except BaseException:
            self._stale |= stale
            raise
        self._seen = {key: each for key, each in seen.items() if each}
        self._has_listed = True

    async def _see(self, listed: Json, is_stale: bool, locked: str | None) -> _Seen | None:
        written, known = listed.get("Labels") or {}, self._seen.get(listed["Id"])
        # A link gives a container further names, each beneath another's.
        name = min(listed.get("Names") or ["/"], key=lambda each: each.count("/"))[1:]
        state, is_labelled = listed["State"], written.get(labels.SHIM) == self._host.shim_id
        is_stale = is_stale or (is_labelled and written.get(labels.PROJECT) == locked)
        if known and not is_stale and (known.name, known.state) == (name, state):
            return known
        if not is_labelled and not is_stale and state in ("created", "exited", "dead"):
            return _Seen(name, state)
        if not (inspected := await self._host.engine.inspect(listed["Id"])):
            return None
        own = labels.recognise(inspected, self._host.shim_id)
        if own or not inspected["State"]["Running"]:
            return _Seen(name, state, own)
        if theirs := labels.recognise(inspected, written.get(labels.SHIM, "")):
            return _Seen(name, state, neighbour=theirs.record)
        return _Seen(name, state, foreign=reach.settings_of(inspected))

    async def _reconcile_holds(self, locked: str | None) -> None:
        present = self._allocator.accelerators
        by_project: dict[str, list[ManagedContainer]] = defaultdict(
            list, {each: [] for each in self._allocator.projects}
        )
        for each in self.containers():
            by_project[each.record.project] += [each] if each.holds_gpus else []
        changing = journal.pending(self._host) | (self._locks.keys() - {locked})
        await self._stops.update(self.containers(), changing)
        for project, holding in by_project.items():
            if project in changing:
                continue
            wanted = {gpu.id: gpu for each in holding for gpu in each.record.accelerators(present)}
            has_none_left = not holding and project in self._allocator.projects
            if has_none_left or wanted.keys() != {each.id for each in self._allocator.held_by(project)}:
                owner = max(holding, key=lambda each: each.created).record.owner if holding else ""
                await self._allocator.hold(project, owner, list(wanted.values()), force=True)
        for each in self.containers():
            if each.is_running and each.strays(present):
                log.warning("stopping a container whose device nodes were renumbered", container=each.name)
                await self._host.engine.stop(each.id, grace_seconds=0)

    def _report(self) -> None:
        present, files = self._allocator.accelerators, self._host.files()
        foreign: dict[str, list[Holder]] = defaultdict(list)
        for each in sorted(self._seen.values(), key=lambda each: each.name):
            reached = reach.of_container(each.foreign, present, files) if each.foreign else set()
            reached.update(gpu.id for gpu in (each.neighbour.accelerators(present) if each.neighbour else ()))
            for accelerator_id in reached:
                foreign[accelerator_id].append(Holder(kind=HOLDER_KIND_CONTAINER, name=each.name))
        containers = [each.message(present) for each in self.containers()]
        usage = Usage(containers=containers, containers_unknown=not self._has_listed)
        self.report = Report(usage, [*self._problems()])
        self._allocator.set_foreign(foreign)

    def _problems(self) -> Iterator[Problem]:
        # A host that has no Docker, and needs none, has no problem.
        if self._outage and (
            self._seen or self._allocator.projects or isinstance(self._outage, EngineHungError)
        ):
            yield problems.docker_unreachable(self._outage)
        for each in self.containers():
            if each.holds_gpus and (strays := each.strays(self._allocator.accelerators)):
                yield problems.misplaced(each, strays[0])
        yield from map(problems.restart_failed, self.failed_restarts())
