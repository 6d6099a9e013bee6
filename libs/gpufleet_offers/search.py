"""The reply to a request for offers."""

import bisect
import heapq
import itertools
from collections.abc import Iterable, Iterator
from operator import attrgetter

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.offer_service_pb2 import ListOffersResponse, Offer
from gpufleet_offers import matching, messages
from gpufleet_offers.hints import hints
from gpufleet_offers.index import EVERY_FLEET, Index, Listing, Shelves
from gpufleet_offers.near_misses import near_misses
from gpufleet_offers.spec import Demand
from gpufleet_offers.stock import Stock

_POSITION = attrgetter("position")


def among(instances: Iterable[Instance], demand: Demand) -> ListOffersResponse:
    """Every offer, in one reply."""
    index = Index()
    for number, instance in enumerate(instances):
        index.put(str(number), instance)
    return page(index, demand)[0]


def page(
    index: Index, demand: Demand, *, fleet: str = EVERY_FLEET, after: str = "", size: int | None = None
) -> tuple[ListOffersResponse, str]:
    """The offers after a position, and the last one's position if more follow."""
    shelves = index.shelves(fleet)
    found = list(matches(shelves, demand))
    reply, last = ListOffersResponse(tolerations=demand.tolerations.texts), ""
    if not found and not after:
        reply.near_misses.extend(near_misses(shelves, demand))
        reply.hints.extend(hints(index, demand, fleet))
        return reply, last
    in_order = heapq.merge(*(_after(after, number, each[2]) for number, each in enumerate(found)))
    shared_parts: dict[int, Offer] = {}
    for listing, number in itertools.islice(in_order, size):
        if number not in shared_parts:
            shared_parts[number] = messages.offer(*found[number][:2])
        reply.offers.add(instance=listing.instance, fleet=listing.fleet).MergeFrom(shared_parts[number])
        last = listing.position
    return reply, last if next(in_order, None) else ""


def _after(position: str, number: int, listings: list[Listing]) -> Iterator[tuple[Listing, int]]:
    for place in range(bisect.bisect_right(listings, position, key=_POSITION), len(listings)):
        yield listings[place], number


def matches(shelves: Shelves, demand: Demand) -> Iterator[tuple[Stock, int, list[Listing]]]:
    for kind, shelf in shelves.items():
        if not matching.kind_misses(demand.gpu, kind):
            for stock, listings in shelf.items():
                if count := matching.fewest(demand, stock):
                    yield stock, count, listings
