"""Keeps the host's snapshot fresh, as replies that are ready to send."""

import asyncio
from dataclasses import dataclass
from typing import Protocol

from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.shim.v1.health_service_pb2 import GetHealthResponse
from gpufleet.shim.v1.instance_info_service_pb2 import GetInstanceInfoResponse, WatchInstanceInfoResponse
from gpufleet_accelerators.detection import Snapshot
from gpufleet_accelerators.settings import Settings
from gpufleet_rpc import lifecycle, logs
from gpufleet_shim.memory import Memory

# A vendor's library can take a second of CPU on a large host, so no one interval suits every host.
CPU_SHARE = 0.003
SHORTEST_REFRESH_SECONDS = 30.0
LONGEST_REFRESH_SECONDS = 300.0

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
        self._source = source
        self._about = about
        self._memory = Memory(settings)
        self._detecting = asyncio.Lock()
        self._replies: Replies | None = None
        self._gone_ids: tuple[str, ...] = ()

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
                await asyncio.sleep(seconds or refresh_interval(cost))
        finally:
            self._source.stop()

    async def accept_changes(self, request_id: str) -> list[str]:
        await self.replies()
        async with self._detecting:
            if (reply := self._memory.earlier_reply(request_id)) is not None:
                return reply
            gone_ids = list(self._gone_ids)
            await self._memory.forget(gone_ids, request_id)
        log.info("changes accepted", forgotten=gone_ids)
        if gone_ids:
            await self._refresh()
        return gone_ids

    async def _refresh(self) -> float:
        async with self._detecting:
            snapshot = await lifecycle.in_daemon_thread(lambda: self._source.detect(self._memory.previous))
            await self._memory.remember(snapshot.info)
            self._gone_ids = snapshot.gone_ids
            self._publish(snapshot)
            return snapshot.cpu_seconds

    def _publish(self, snapshot: Snapshot) -> None:
        state = WatchInstanceInfoResponse(info=snapshot.info, health=snapshot.health)
        state.info.MergeFrom(self._about)
        state.info.problems.extend(self._memory.problems())
        state.info.problems.sort(key=lambda problem: -problem.severity)
        info = GetInstanceInfoResponse(info=state.info)
        info.detect_time.GetCurrentTime()
        watch = state.SerializeToString()
        if self._replies and self._replies.watch == watch:
            self._replies = Replies(info.SerializeToString(), self._replies.health, self._replies.watch)
            return
        health = GetHealthResponse(health=state.health)
        self._replies = Replies(info.SerializeToString(), health.SerializeToString(), watch)
        self.changed.notify()
        if not state.info.simulated:
            log.info(
                "host detected",
                accelerators=len(state.info.accelerators),
                drivers={driver.vendor: driver.version for driver in state.info.drivers},
                problems=sorted({problem.code for problem in state.info.problems}),
            )
