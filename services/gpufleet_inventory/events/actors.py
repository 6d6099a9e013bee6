"""Finds who asked for an event's change, among the attributions that came with it."""

from collections.abc import Sequence

from gpufleet.common.v1.user_pb2 import Attribution
from gpufleet.inventory.v1.event_service_pb2 import Event
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_inventory.events import cards
from gpufleet_inventory.store.event_kinds import Kind

_OF_CORDONS = (Kind.CORDONED, Kind.UNCORDONED)


class Actors:
    """One report's attributions, by the kind and the subject of the events that they explain."""

    def __init__(self, host: Instance, attributions: Sequence[Attribution]) -> None:
        self._found: dict[tuple[str, str], Attribution] = {}
        for attribution in attributions:
            subject = attribution.subject
            if attribution.kind in _OF_CORDONS:
                named = (cards.key(one) for one in host.info.accelerators if one.id == subject)
                subject = next(named, subject)
            self._found[attribution.kind, subject] = attribution

    def has_released(self, allocation_id: str) -> bool:
        return (Kind.RELEASED, allocation_id) in self._found

    def of(self, event: Event) -> Attribution | None:
        cordoned = "".join(event.accelerators) if event.kind in _OF_CORDONS else ""
        return self._found.get((event.kind, event.allocation_id or event.project or cordoned))
