"""Keeps the host's snapshot fresh, as replies that are ready to send."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from google.protobuf.timestamp_pb2 import Timestamp

from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.problem_pb2 import Problem
from gpufleet.shim.v1.health_service_pb2 import GetHealthResponse
from gpufleet.shim.v1.instance_info_service_pb2 import GetInstanceInfoResponse, WatchInstanceInfoResponse
from gpufleet_accelerators.detection import Snapshot
from gpufleet_accelerators.settings import Settings
from gpufleet_rpc import lifecycle, logs
from gpufleet_shim.memory import Memory
from gpufleet_shim.use_tracking import UseTracker

# A vendor's library can take a second of CPU on a large host, so no one interval suits every host.
CPU_SHARE = 0.003
SHORTEST_REFRESH_SECONDS = 30.0
LONGEST_REFRESH_SECONDS = 300.0
# However often it is asked to look again.
_SHORTEST_PAUSE_SECONDS = 1.0

log = logs.logger("shim")


class Source(Protocol):
    def detect(self, previous: InstanceInfo | None = None) -> Snapshot: ...

    def stop(self) -> None: ...


@dataclass(frozen=True)
class Replies:
    info: bytes
    health: bytes
    # The same object for as long as the host stays the same.
    watch: bytes


def refresh_interval(cpu_seconds: float) -> float:
    return min(max(cpu_seconds / CPU_SHARE, SHORTEST_REFRESH_SECONDS), LONGEST_REFRESH_SECONDS)


class Monitor:
    def __init__(self, source: Source, settings: Settings, about: InstanceInfo) -> None:
        """`about` is what the shim says of itself."""
        self.changed = lifecycle.Signal()
        # What was last published.
        self.state = WatchInstanceInfoResponse()
        self.detected = lifecycle.Signal()
        self.snapshot: Snapshot | None = None
        self.use = UseTracker(settings, self.publish, self.look_again)
        # Whoever knows more of the accelerators than detection does adds it here.
        self.complete: Callable[[WatchInstanceInfoResponse], None] = lambda _state: None
        self._source = source
        self._about = about
        self._memory = Memory(settings)
        self._detecting = asyncio.Lock()
        self._replies: Replies | None = None
        self._state_problems: list[Problem] = []
        self._detect_time = Timestamp()
        self._wanted = asyncio.Event()

    async def replies(self) -> Replies:
        while self._replies is None:
            await self.changed.wait()
        return self._replies

    async def keep_fresh(self, seconds: float | None) -> None:
        try:
            while True:
                cost = 0.0
                try:
                    cost = await self._refresh()
                except Exception:
                    log.exception("detection failed")
                pause = seconds or refresh_interval(cost)
                await asyncio.sleep(min(pause, _SHORTEST_PAUSE_SECONDS))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause - _SHORTEST_PAUSE_SECONDS):
                        await self._wanted.wait()
                self._wanted.clear()
        finally:
            self._source.stop()

    async def accept_changes(self, request_id: str) -> list[str]:
        await self.replies()
        async with self._detecting:
            if (reply := self._memory.earlier_reply(request_id)) is not None:
                return reply
            gone_ids = list(self.snapshot.gone_ids if self.snapshot else ())
            await self._memory.forget(gone_ids, request_id)
        log.info("changes accepted", forgotten=gone_ids)
        if gone_ids:
            await self._refresh()
        return gone_ids

    def look_again(self) -> None:
        self._wanted.set()

    def publish(self) -> None:
        if self.snapshot is None:
            return
        state = WatchInstanceInfoResponse(
            info=self.snapshot.info, health=self.snapshot.health, usage=self.use.usage
        )
        state.info.MergeFrom(self._about)
        state.info.problems.extend(self._state_problems)
        self.complete(state)
        state.info.problems.sort(key=lambda problem: -problem.severity)
        info = GetInstanceInfoResponse(info=state.info, usage=state.usage, detect_time=self._detect_time)
        if self._replies and state == self.state:
            self._replies = dataclasses.replace(self._replies, info=info.SerializeToString())
            return
        if state.info != self.state.info and not state.info.simulated:
            _log_facts(state.info)
        health = GetHealthResponse(health=state.health)
        self.state = state
        self._replies = Replies(*(each.SerializeToString() for each in (info, health, state)))
        self.changed.notify()

    async def _refresh(self) -> float:
        async with self._detecting:
            start_time = time.monotonic()
            with self.use.devices.probing():
                snapshot = await lifecycle.in_daemon_thread(
                    lambda: self._source.detect(self._memory.previous)
                )
            await self._memory.remember(snapshot.info)
            self.snapshot, self._state_problems = snapshot, list(self._memory.problems())
            self._detect_time.GetCurrentTime()
            self.use.adopt(snapshot, start_time)
            self.publish()
            self.detected.notify()
            return snapshot.cpu_seconds


def _log_facts(info: InstanceInfo) -> None:
    log.info(
        "host detected",
        accelerators=len(info.accelerators),
        drivers={driver.vendor: driver.version for driver in info.drivers},
        problems=sorted({problem.code for problem in info.problems}),
    )
