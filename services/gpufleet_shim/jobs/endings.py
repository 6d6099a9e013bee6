"""Decides how an execution has ended, and whether a GPU was the cause."""

import signal
import time
from collections.abc import Collection

from gpufleet.common.v1 import execution_pb2 as pb
from gpufleet_rpc import logs
from gpufleet_shim.devices import faults
from gpufleet_shim.devices.allocator import Allocator
from gpufleet_shim.facts.monitor import Monitor
from gpufleet_shim.jobs.records import Record
from gpufleet_shim.jobs.runner import Exit

_AT_TIME_LIMIT = "It was stopped at its time limit."
_PAST_TIME_LIMIT = "It ran past its time limit, which passed while the shim was not running."
# A container that ends this soon after its limit might have done so before a signal reached it.
_SLACK_SECONDS = 1.0
# What a shutdown leaves. The last is Docker's, for a container that it finds dead as it starts.
_SHUTDOWN_CODES = (128 + signal.SIGTERM, 128 + signal.SIGKILL, 255)
_AT_A_LIMIT = (pb.ENDING_TIMED_OUT, pb.ENDING_OUT_OF_MEMORY)

log = logs.logger("shim")

# With its message.
Verdict = tuple[pb.Ending.ValueType, str]


class Judge:
    """Weighs a program's exit against why it was stopped, and against the state of its host."""

    def __init__(self, allocator: Allocator, monitor: Monitor) -> None:
        self._allocator, self._monitor = allocator, monitor
        self._start_time = time.time()

    async def verdict(self, record: Record, exited: Exit, earlier_crashes: Collection[str]) -> Verdict:
        """`earlier_crashes` is what `crashes` returned before it started."""
        has_rebooted = record.boot_id != self._allocator.info.boot_id
        loss = "The host restarted while it ran." if has_rebooted else exited.loss
        was_killed = loss and exited.code in _SHUTDOWN_CODES and exited.ending not in _AT_A_LIMIT
        is_lost = exited.code is None or was_killed
        was_stopped = record.stop_time and record.stop_time <= (exited.time or record.stop_time)
        if was_stopped and not (is_lost and record.ending == pb.ENDING_TIMED_OUT):
            return record.ending, record.message
        if is_lost:
            return pb.ENDING_HOST_FAILED, loss or exited.message
        if _is_overdue(record, exited.time):
            return pb.ENDING_TIMED_OUT, _PAST_TIME_LIMIT
        if exited.ending == pb.ENDING_TIMED_OUT:
            return exited.ending, _AT_TIME_LIMIT
        if exited.ending == pb.ENDING_OUT_OF_MEMORY:
            limit = f", at its limit of {record.memory_mib} MiB" if record.memory_mib else ""
            return pb.ENDING_OUT_OF_MEMORY, f"It ran out of memory{limit}."
        if exited.ending != pb.ENDING_EXITED or not (exited.code and record.keys):
            return exited.ending, exited.message
        # A program usually crashes of a fault before the next detection would find that.
        try:
            await self._monitor.look_afresh()
        except Exception:
            log.exception("detection failed")
        if failure := self.gpu_failure(record, since=record.launch_time):
            return pb.ENDING_GPU_FAILED, failure
        crashes = (crash for crash in self.crashes(record) if crash not in earlier_crashes)
        return pb.ENDING_EXITED, next(crashes, exited.message)

    def at_time_limit(self, record: Record) -> str:
        """What to say of one that this shim stops as its time is up."""
        return _PAST_TIME_LIMIT if _is_overdue(record, self._start_time) else _AT_TIME_LIMIT

    def gpu_failure(self, record: Record, since: float | None = None) -> str:
        """Says which of its accelerators is failing, if any. Given `since`, a fault that is over counts."""
        checkpoint, snapshot = self._allocator.checkpoint, self._monitor.snapshot
        failures = (faults.failure(checkpoint, snapshot, key, since) for key in record.keys if snapshot)
        return next(filter(None, failures), "")

    def crashes(self, record: Record) -> list[str]:
        """What the driver has logged of programs' own faults on its accelerators."""
        return [
            problem.message
            for problem in self._allocator.info.problems
            if problem.code == "xid_application" and problem.accelerator_id in record.accelerator_ids
        ]


def _is_overdue(record: Record, moment: float | None) -> bool:
    """Only a container can be, as a plain process has a supervisor to stop it."""
    limit = record.expire_time
    return bool(record.image and limit and moment and moment > limit + _SLACK_SECONDS)
