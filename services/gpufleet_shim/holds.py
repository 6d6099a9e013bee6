"""The authority on who holds this host's accelerators. A change is on disk before anyone hears of it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.container_pb2 import Container
from gpufleet.common.v1.health_pb2 import HEALTH_STATUS_DEGRADED
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR, Problem
from gpufleet.common.v1.usage_pb2 import Holder
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.shim.v1.instance_info_service_pb2 import WatchInstanceInfoResponse
from gpufleet_accelerators.settings import Settings
from gpufleet_accelerators.use import unlisted
from gpufleet_offers import choosing
from gpufleet_rpc import lifecycle, state_files
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_shim import book, faults, keys, strangers, usage
from gpufleet_shim.book import Book, Hold
from gpufleet_shim.monitor import Monitor

FIRST_REPORT_SECONDS = 3.0


class Holds:
    def __init__(self, monitor: Monitor, settings: Settings) -> None:
        self.changed = monitor.changed
        self._monitor = monitor
        self._folder = settings.state_dir
        self._changing = asyncio.Lock()
        self._engine = usage.EngineReport()
        self._has_report = asyncio.Event()
        self._has_report.set()
        self._damage: Problem | None = None
        try:
            self.book = book.load(self._folder)
        except state_files.DamagedError:
            self.book, self._damage = Book(), _damaged(str(self._folder / book.FILE_NAME))
        monitor.complete = self._complete

    async def ready(self) -> None:
        await self._monitor.replies()

    def expect_report(self) -> None:
        self._engine = usage.EngineReport(containers=None)
        self._has_report.clear()

    async def first_report(self) -> None:
        """Until then, other people's containers are unknown. An engine that hangs blocks nothing for long."""
        await self.ready()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_REPORT_SECONDS):
                await self._has_report.wait()
        self._has_report.set()
        await self.refresh_use()

    async def refresh_use(self) -> None:
        """Call it before accelerators are chosen, so that one that was just taken is not."""
        await self._monitor.use.make_fresh()

    @property
    def info(self) -> InstanceInfo:
        return self._monitor.state.info

    @property
    def accelerators(self) -> list[Accelerator]:
        return list(self._monitor.state.info.accelerators)

    @property
    def projects(self) -> list[str]:
        return list(self.book.projects)

    def held_by(self, project: str) -> list[Accelerator]:
        hold, present = self.book.projects.get(project), self.accelerators
        return [each for key in (hold.keys if hold else ()) if (each := keys.find(key, present))]

    def choose(
        self, request: GpuRequest, *, blocks: int = 0, project: str = "", taken: Collection[str] = ()
    ) -> list[Accelerator]:
        """Changes nothing. What the project holds counts as idle."""
        self._refuse_if_damaged()
        if not project and (unheld := choosing.open_to_all(self.accelerators, request)):
            raise FailedPreconditionError(f"{unheld[0].id} is for a display, and is not handed out.")
        own = {each.id for each in self.held_by(project)}
        unread = self._monitor.use.unread_ids
        return choosing.choose(self._as_instance(blocks), request, own=own, taken=taken, unread=unread)

    async def hold(
        self, project: str, owner: str, accelerators: Sequence[Accelerator], *, force: bool = False
    ) -> None:
        """Replaces all that a project holds. Without `force`, what is new to it must be idle."""
        async with self.change() as draft:
            earlier, before = draft.projects.pop(project, None), {each.id for each in self.held_by(project)}
            wanted = {each.id: keys.key_of(each) for each in accelerators}
            if not force and (new := wanted.keys() - before):
                await self.refresh_use()
                choosing.check_idle(self._as_instance(0), new, self._monitor.use.unread_ids)
            if wanted:
                since = earlier.create_time if earlier else time.time()
                draft.projects[project] = Hold(owner, sorted(wanted.values()), since)
        if given_back := before - wanted.keys():
            self._monitor.use.forget(given_back)

    def report(
        self,
        containers: Sequence[Container] | None,
        foreign: Mapping[str, Sequence[Holder]],
        problems: Sequence[Problem],
    ) -> None:
        self._engine = usage.EngineReport(containers, foreign, problems)
        self._monitor.publish()
        self._has_report.set()

    @contextlib.asynccontextmanager
    async def change(self) -> AsyncIterator[Book]:
        """One at a time. The draft becomes the book unless the block raises."""
        await self.ready()
        async with self._changing:
            self._refuse_if_damaged()
            draft = self.book.copy()
            yield draft
            if draft != self.book:
                await lifecycle.uninterrupted(self._adopt(draft))

    async def _adopt(self, draft: Book) -> None:
        await asyncio.to_thread(book.save, self._folder, draft)
        self.book = draft
        self._monitor.publish()

    def _as_instance(self, blocks: int) -> Instance:
        state = self._monitor.state
        return Instance(info=state.info, health=state.health, usage=state.usage, blocks=blocks or None)

    def _complete(self, state: WatchInstanceInfoResponse) -> None:
        info = state.info
        state.usage.CopyFrom(usage.describe(list(info.accelerators), state.usage, self.book, self._engine))
        strangers.mark(state.usage, self._monitor.use.allocation_ids)
        faults.describe(self.book, info, state.health)
        info.problems.extend([*self._engine.problems, *filter(None, [self._damage])])
        # Work that should be running is not, which the GPUs' own checks cannot see.
        if any(each.code == "container_restart_failed" for each in self._engine.problems):
            state.health.status = max(state.health.status, HEALTH_STATUS_DEGRADED)
        info.problems.extend([*unlisted.problems(info, state.usage), *strangers.problems(state.usage)])

    def _refuse_if_damaged(self) -> None:
        if self._damage:
            raise FailedPreconditionError(f"{self._damage.message} {self._damage.fix}")


def _damaged(path: str) -> Problem:
    return Problem(
        code="holds_damaged",
        severity=SEVERITY_ERROR,
        message=f"{path} is damaged, so nobody knows who holds what, and nothing is handed out.",
        cause="A disk fault or an edit.",
        fix="Restore the file, or move it away to give up all that it held. Then restart the shim.",
    )
