"""What came closest to a demand that nothing satisfies, and why it failed."""

import heapq
from typing import NamedTuple

from gpufleet.inventory.v1.offer_service_pb2 import MissReason, NearMiss
from gpufleet_drivers import cuda
from gpufleet_offers import matching, messages
from gpufleet_offers.index import Listing, Shelves
from gpufleet_offers.matching import Miss
from gpufleet_offers.ranges import Range
from gpufleet_offers.spec import Demand
from gpufleet_offers.stock import Stock

MAX_NEAR_MISSES = 5
# What passes with time is nearest, then a smaller host, then other hardware.
_DISTANCE = {
    Miss.BUSY: 1,
    Miss.UNAVAILABLE: 2,
    Miss.UNUSABLE: 2,
    Miss.GROUP: 2,
    Miss.DRIVER: 3,
    Miss.CUDA: 3,
    Miss.COUNT: 3,
    Miss.CPU: 3,
    Miss.MEMORY: 3,
    Miss.GPU_MEMORY: 4,
    Miss.NAME: 6,
    Miss.VENDOR: 6,
}


class _Candidate(NamedTuple):
    rank: tuple[float, ...]
    listings: list[Listing]
    stock: Stock
    misses: list[Miss]


def near_misses(shelves: Shelves, demand: Demand) -> list[NearMiss]:
    misses_of = {kind: matching.kind_misses(demand.gpu, kind) for kind in shelves}
    closest: list[_Candidate] = []
    for kind in sorted(shelves, key=lambda kind: _distance(misses_of[kind])):
        if len(closest) == MAX_NEAR_MISSES and closest[-1].rank[0] < _distance(misses_of[kind]):
            break
        for stock, listings in shelves[kind].items():
            misses = misses_of[kind] + matching.stock_misses(demand, stock)
            closest.append(_Candidate(_rank(demand, stock, misses), listings, stock, misses))
        closest = heapq.nsmallest(MAX_NEAR_MISSES, closest, key=lambda each: (each.rank, each.listings[0]))
    return [
        NearMiss(
            instance=listings[0].instance,
            fleet=listings[0].fleet,
            gpu=messages.gpu(stock, stock.present),
            reasons=[
                MissReason(code=each.name.lower(), message=_why(each, demand, stock)) for each in misses
            ],
            similar_instance_count=len(listings) - 1,
            simulated=stock.simulated,
        )
        for _, listings, stock, misses in closest
    ]


def _distance(misses: list[Miss]) -> int:
    return sum(map(_DISTANCE.__getitem__, misses))


def _rank(demand: Demand, stock: Stock, misses: list[Miss]) -> tuple[float, ...]:
    spec = demand.gpu
    return (
        _distance(misses),
        spec.memory_gb.gap_to(stock.kind.nominal_memory_gb) if spec.memory_gb else 0,
        demand.memory_gb.gap_to(stock.memory_mib / 1024) if demand.memory_gb else 0,
        demand.cpus.gap_to(stock.cpus) if demand.cpus else 0,
        spec.count.gap_to(stock.idle),
    )


def _why(miss: Miss, demand: Demand, stock: Stock) -> str:
    spec, kind = demand.gpu, stock.kind
    match miss:
        case Miss.VENDOR:
            return f"the vendor is {kind.vendor}, not {spec.vendor}"
        case Miss.NAME if kind.display_only and not spec.names:
            return f"it is for a display, and is given only by its name, {kind.name}"
        case Miss.NAME if kind.name:
            return f"the model is {kind.name}, not {' or '.join(spec.names)}"
        case Miss.NAME:
            return "the model is unknown"
        case Miss.GPU_MEMORY if spec.memory_gb and kind.nominal_memory_gb:
            return f"each has {kind.nominal_memory_gb}GB, not {spec.memory_gb.in_words('GB')}"
        case Miss.GPU_MEMORY:
            return "the size is unknown"
        case Miss.COUNT:
            return f"it has {stock.present}, not {spec.count.in_words()}"
        case Miss.GROUP:
            return f"they go in groups of {stock.group}"
        case Miss.CPU | Miss.MEMORY:
            return _host_share(miss, demand, stock)
        case Miss.DRIVER if demand.driver and stock.platform.driver:
            return f"the driver is {stock.platform.driver}, not {demand.driver.text}"
        case Miss.DRIVER:
            return "the driver's version is unknown"
        case Miss.CUDA:
            verdict = cuda.judge(stock.platform, demand.cuda or ())
            least = verdict.least_driver
            return verdict.reason + (f", and it takes driver {least}" if least else "")
        case Miss.UNUSABLE:
            return f"{stock.usable} of {stock.present} can take work{_need(demand, stock)}"
        case Miss.BUSY:
            free = "idle" if stock.free_shares is None else "with a free share"
            return f"{stock.idle} of {stock.present} {free}{_need(demand, stock)}"
        case Miss.UNAVAILABLE:
            return matching.obstacle(demand, stock)


def _need(demand: Demand, stock: Stock) -> str:
    needed = matching.nearest_count(demand, stock)
    return f", and it takes {needed}" if needed > 1 else ""


def _host_share(miss: Miss, demand: Demand, stock: Stock) -> str:
    count = matching.nearest_count(demand, stock)
    if miss is Miss.CPU:
        what, share, wanted, unit = "CPU count", float(stock.cpus_with(count)), demand.cpus, ""
    else:
        what, share, wanted, unit = "memory", stock.memory_mib_with(count) / 1024, demand.memory_gb, "GB"
    if not share:
        return f"the host's {what} is unknown"
    asked = (wanted or Range()).in_words(unit)
    return f"the {what} that goes with {count} of them is {round(share, 2):g}{unit}, not {asked}"
