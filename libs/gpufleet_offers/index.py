"""An index of instances by capacity, so that a search checks identical hosts only once."""

import bisect
from collections.abc import Mapping
from typing import NamedTuple

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_offers.capacity import Capacity, capacities
from gpufleet_offers.devices import Kind

EVERY_FLEET = ""


class IndexEntry(NamedTuple):
    """One instance's place in the index."""

    # Orders offers by instance name and then by kind, and stays the same while the capacity changes.
    position: str
    instance: str
    fleet: str


# Every list is sorted, and no list or mapping is empty.
CapacityByKind = Mapping[Kind, Mapping[Capacity, list[IndexEntry]]]


class Index:
    """Instances grouped by fleet, then by kind of accelerator, then by capacity."""

    def __init__(self) -> None:
        self._by_fleet: dict[str, dict[Kind, dict[Capacity, list[IndexEntry]]]] = {}
        self._by_id: dict[str, list[tuple[Capacity, IndexEntry]]] = {}

    @property
    def fleets(self) -> list[str]:
        return [fleet for fleet in self._by_fleet if fleet != EVERY_FLEET]

    def by_kind(self, fleet: str) -> CapacityByKind:
        return self._by_fleet.get(fleet, {})

    def put(self, instance_id: str, instance: Instance) -> None:
        self.remove(instance_id)
        name, own_fleet = instance.name, instance.fleet
        self._by_id[instance_id] = [
            (capacity, IndexEntry(f"{name} {tuple(capacity.kind)}", name, own_fleet))
            for capacity in capacities(instance)
        ]
        for capacity, entry in self._by_id[instance_id]:
            for fleet in {EVERY_FLEET, entry.fleet}:
                by_capacity = self._by_fleet.setdefault(fleet, {}).setdefault(capacity.kind, {})
                bisect.insort(by_capacity.setdefault(capacity, []), entry)

    def remove(self, instance_id: str) -> None:
        for capacity, entry in self._by_id.pop(instance_id, ()):
            for fleet in {EVERY_FLEET, entry.fleet}:
                by_kind = self._by_fleet[fleet]
                entries = by_kind[capacity.kind][capacity]
                del entries[bisect.bisect_left(entries, entry)]
                if not entries:
                    del by_kind[capacity.kind][capacity]
                if not by_kind[capacity.kind]:
                    del by_kind[capacity.kind]
                if not by_kind:
                    del self._by_fleet[fleet]
