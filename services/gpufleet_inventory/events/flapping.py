"""Keeps a host that comes and goes from flooding the history.

Past the first few changes of a run, each event replaces the one before it. So the newest always tells the
present state, and no timer has to write it later.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from gpufleet.inventory.v1.event_service_pb2 import Event
from gpufleet_inventory.store.event_kinds import Kind

# A run of changes ends with this much quiet.
QUIET_SECONDS = 15 * 60
KEPT_CHANGES = 4

_TOPICS: dict[str, str] = {
    **dict.fromkeys((Kind.HOST_UNREACHABLE, Kind.HOST_BACK), "status"),
    **dict.fromkeys((Kind.GPU_LOST, Kind.GPU_BACK, Kind.GPU_ADDED), "presence"),
    Kind.HEALTH_CHANGED: "health",
    Kind.STRANGER_PROCESS: "stranger",
}


@dataclass(frozen=True, slots=True)
class _Run:
    changes: int
    last_id: str
    last_seconds: int


class Flapping:
    """Folds a run of back-and-forth changes into one event with a count."""

    def __init__(self) -> None:
        # Oldest first.
        self._runs: dict[tuple[str, ...], _Run] = {}

    def fold(self, event: Event) -> None:
        run = self._run_before(event)
        if run and run.changes >= KEPT_CHANGES:
            event.flap_count = run.changes + 1
            event.message += f" It is flapping: {event.flap_count} changes in a row."
            if run.changes > KEPT_CHANGES:
                event.replaced_id = run.last_id

    def note(self, stored: Iterable[Event]) -> None:
        for event in stored:
            if event.kind in _TOPICS:
                run, now = self._run_before(event), event.time.seconds
                changes = event.flap_count or (run.changes + 1 if run else 1)
                self._runs.pop(_subject(event), None)
                self._runs[_subject(event)] = _Run(changes, event.id, now)
                while self._runs[oldest := next(iter(self._runs))].last_seconds < now - QUIET_SECONDS:
                    del self._runs[oldest]

    def _run_before(self, event: Event) -> _Run | None:
        run = self._runs.get(_subject(event)) if event.kind in _TOPICS else None
        return run if run and event.time.seconds - run.last_seconds < QUIET_SECONDS else None


def _subject(event: Event) -> tuple[str, ...]:
    return (event.instance_id, _TOPICS[event.kind], *event.accelerators)
