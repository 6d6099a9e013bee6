"""Detects the host in the background, and keeps the latest facts."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from google.protobuf.timestamp_pb2 import Timestamp

from gpufleet.common.v1.health_pb2 import Health
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.usage_pb2 import Usage
from gpufleet_accelerators.detection import Snapshot
from gpufleet_accelerators.settings import Settings
from gpufleet_rpc import lifecycle, logs
from gpufleet_shim.facts.hardware_store import HardwareStore
from gpufleet_shim.facts.use_tracking import UseTracker

# A vendor's library can take a second of CPU on a large host, so no one interval suits every host.
CPU_FRACTION = 0.003
SHORTEST_REFRESH_SECONDS = 30.0
LONGEST_REFRESH_SECONDS = 300.0
# However often it is asked to look again.
_SHORTEST_PAUSE_SECONDS = 1.0

log = logs.logger("shim")


class Source(Protocol):
    """Detects the host's hardware."""

    def detect(self, previous: InstanceInfo | None = None) -> Snapshot: ...

    def stop(self) -> None: ...


@dataclass(frozen=True)
class Facts:
    """What detection last found. Each change makes a new one."""

    info: InstanceInfo = field(default_factory=InstanceInfo)
    health: Health = field(default_factory=Health)
    # Only the processes on each accelerator.
    usage: Usage = field(default_factory=Usage)
    # The allocation that each process names in its environment, by pid.
    allocation_ids: Mapping[int, str] = field(default_factory=dict)
    detect_time: Timestamp = field(default_factory=Timestamp)


def refresh_interval(cpu_seconds: float) -> float:
    return min(max(cpu_seconds / CPU_FRACTION, SHORTEST_REFRESH_SECONDS), LONGEST_REFRESH_SECONDS)


class Monitor:
    """Runs detection, and holds its result for everyone else to read."""

    def __init__(
        self, source: Source, settings: Settings, about: InstanceInfo, changed: lifecycle.Signal
    ) -> None:
        """`about` is what the shim says of itself. `changed` is notified when there are new facts."""
        self.facts = Facts()
        self.detected = lifecycle.Signal()
        self.snapshot: Snapshot | None = None
        self.use = UseTracker(settings, self._take_use, self._look_again)
        self._changed = changed
        self._source = source
        self._about = about
        self._hardware = HardwareStore(settings)
        self._detecting, self._looking = asyncio.Lock(), asyncio.Lock()
        self._wanted = asyncio.Event()
        # Of the last detection.
        self._start_time = self._end_time = 0.0

    async def ready(self) -> None:
        """Waits for the first detection."""
        while self.snapshot is None:
            await self.detected.wait()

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
        await self.ready()
        async with self._detecting:
            if (reply := self._hardware.earlier_reply(request_id)) is not None:
                return reply
            gone_ids = list(self.snapshot.gone_ids if self.snapshot else ())
            await self._hardware.forget(gone_ids, request_id)
        log.info("changes accepted", forgotten=gone_ids)
        if gone_ids:
            await self._refresh()
        return gone_ids

    async def look_afresh(self) -> None:
        """Returns once a detection that began after this call has ended.

        Callers share one. It follows a pause as long as the last one took, which lets more of them gather.
        """
        asked_time = time.monotonic()
        async with self._looking:
            if self._start_time < asked_time:
                pause = min(self._end_time - self._start_time, _SHORTEST_PAUSE_SECONDS)
                await asyncio.sleep(self._end_time + pause - time.monotonic())
                await self._refresh()

    def _look_again(self) -> None:
        self._wanted.set()

    def _take_use(self) -> None:
        self.facts = dataclasses.replace(
            self.facts, usage=self.use.usage, allocation_ids=self.use.allocation_ids
        )
        self._changed.notify()

    async def _refresh(self) -> float:
        async with self._detecting:
            start_time = time.monotonic()
            with self.use.devices.probing():
                snapshot = await lifecycle.in_daemon_thread(
                    lambda: self._source.detect(self._hardware.previous)
                )
            await self._hardware.remember(snapshot.info)
            info, detect_time = InstanceInfo(), Timestamp()
            info.CopyFrom(snapshot.info)
            info.MergeFrom(self._about)
            info.problems.extend(self._hardware.problems())
            detect_time.GetCurrentTime()
            self.snapshot, self.facts = snapshot, Facts(info, snapshot.health, detect_time=detect_time)
            self._start_time, self._end_time = start_time, time.monotonic()
            self.use.take_snapshot(snapshot, start_time)
            self._take_use()
            self.detected.notify()
            return snapshot.cpu_seconds
