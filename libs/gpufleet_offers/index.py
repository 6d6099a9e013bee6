"""Instances by their stock, so that a search judges each kind of host once, however many there are."""

import bisect
from collections.abc import Mapping
from typing import NamedTuple

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_offers.devices import Kind
from gpufleet_offers.stock import Stock, stocks

EVERY_FLEET = ""


class Listing(NamedTuple):
    # Orders offers by instance name and then by kind, and stays the same while the stock changes.
    position: str
    instance: str
    fleet: str


# The listings of each stock are sorted, and no entry is empty.
Shelves = Mapping[Kind, Mapping[Stock, list[Listing]]]


class Index:
    def __init__(self) -> None:
        self._by_fleet: dict[str, dict[Kind, dict[Stock, list[Listing]]]] = {}
        self._by_id: dict[str, list[tuple[Stock, Listing]]] = {}

    @property
    def fleets(self) -> list[str]:
        return [fleet for fleet in self._by_fleet if fleet != EVERY_FLEET]

    def shelves(self, fleet: str) -> Shelves:
        return self._by_fleet.get(fleet, {})

    def put(self, instance_id: str, instance: Instance) -> None:
        self.remove(instance_id)
        name, own_fleet = instance.name, instance.fleet
        self._by_id[instance_id] = [
            (stock, Listing(f"{name} {tuple(stock.kind)}", name, own_fleet)) for stock in stocks(instance)
        ]
        for stock, listing in self._by_id[instance_id]:
            for fleet in {EVERY_FLEET, listing.fleet}:
                shelf = self._by_fleet.setdefault(fleet, {}).setdefault(stock.kind, {})
                bisect.insort(shelf.setdefault(stock, []), listing)

    def remove(self, instance_id: str) -> None:
        for stock, listing in self._by_id.pop(instance_id, ()):
            for fleet in {EVERY_FLEET, listing.fleet}:
                shelves = self._by_fleet[fleet]
                listings = shelves[stock.kind][stock]
                del listings[bisect.bisect_left(listings, listing)]
                if not listings:
                    del shelves[stock.kind][stock]
                if not shelves[stock.kind]:
                    del shelves[stock.kind]
                if not shelves:
                    del self._by_fleet[fleet]
