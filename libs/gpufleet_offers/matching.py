"""Whether stock satisfies a demand, and with how many accelerators."""

import bisect
import enum
import functools
import re

from gpufleet_drivers import cuda
from gpufleet_offers.devices import Kind
from gpufleet_offers.ranges import Range
from gpufleet_offers.spec import VENDORS, Demand, GpuSpec
from gpufleet_offers.stock import Stock


class Miss(enum.Enum):
    """The ways to miss. Each name, in lower case, is a `MissReason.code`."""

    VENDOR = enum.auto()
    NAME = enum.auto()
    GPU_MEMORY = enum.auto()
    COUNT = enum.auto()
    GROUP = enum.auto()
    CPU = enum.auto()
    MEMORY = enum.auto()
    DRIVER = enum.auto()
    CUDA = enum.auto()
    UNUSABLE = enum.auto()
    BUSY = enum.auto()
    UNAVAILABLE = enum.auto()


def kind_misses(spec: GpuSpec, kind: Kind) -> list[Miss]:
    misses = []
    if spec.vendor not in ("", kind.vendor.lower()):
        misses.append(Miss.VENDOR)
    if (spec.names or kind.display_only) and spellings(kind).isdisjoint(map(plain, spec.names)):
        misses.append(Miss.NAME)
    if not _allows(spec.memory_gb, kind.nominal_memory_gb):
        misses.append(Miss.GPU_MEMORY)
    return misses


def fewest(demand: Demand, stock: Stock) -> int | None:
    """For stock of a kind that has no misses."""
    if (demand.driver or demand.cuda) and _driver_misses(demand, stock):
        return None
    counts = allowed_counts(demand.gpu.count, stock.group, stock.idle)
    return _fewest_for_host(demand, stock, counts) if counts and not obstacle(demand, stock) else None


def obstacle(demand: Demand, stock: Stock) -> str:
    """Why none of the stock can be had for this demand, whatever the count."""
    if stock.obstacle or not stock.taints:
        return stock.obstacle
    taints = [taint for taint in stock.taints if taint not in demand.tolerations]
    flags = " ".join(f"--tolerate {taint}" for taint in taints)
    return f"it is tainted, and is offered with `{flags}`" if taints else ""


def stock_misses(demand: Demand, stock: Stock) -> list[Miss]:
    """Empty just when `fewest` finds a count."""
    misses = ([Miss.UNAVAILABLE] if obstacle(demand, stock) else []) + _driver_misses(demand, stock)
    counts = allowed_counts(demand.gpu.count, stock.group, stock.present)
    if not counts:
        return [*misses, Miss.GROUP if allowed_counts(demand.gpu.count, 1, stock.present) else Miss.COUNT]
    needed = _fewest_for_host(demand, stock, counts)
    if needed is None:
        count = nearest_count(demand, stock)
        misses += [] if _allows(demand.cpus, stock.cpus_with(count)) else [Miss.CPU]
        misses += [] if _allows(demand.memory_gb, stock.memory_mib_with(count) / 1024) else [Miss.MEMORY]
    elif needed > stock.idle:
        misses.append(Miss.UNUSABLE if needed > stock.usable else Miss.BUSY)
    return misses


def nearest_count(demand: Demand, stock: Stock) -> int:
    """The fewest that bring enough of the host, else the most. For stock that has a count in range."""
    counts = allowed_counts(demand.gpu.count, stock.group, stock.present)
    return counts[min(_first_with_enough(demand, stock, counts), len(counts) - 1)]


@functools.lru_cache(maxsize=4096)
def spellings(kind: Kind) -> frozenset[str]:
    """A vendor that the grammar does not know reads as a model, so it answers as one."""
    names = [kind.name, "" if kind.vendor in VENDORS else kind.vendor]
    if kind.profile:
        names.append(f"MIG-{kind.profile}" if kind.vendor == "nvidia" else kind.profile)
    return frozenset(filter(None, map(plain, names)))


@functools.lru_cache(maxsize=4096)
def plain(name: str) -> str:
    return re.sub(r"[^A-Z0-9]", "", name.upper())


def _driver_misses(demand: Demand, stock: Stock) -> list[Miss]:
    misses = [Miss.DRIVER] if demand.driver and stock.platform.driver not in demand.driver else []
    if demand.cuda and cuda.judge(stock.platform, demand.cuda).fit > cuda.Fit.MINOR_VERSION:
        misses.append(Miss.CUDA)
    return misses


def _allows(wanted: Range | None, value: float) -> bool:
    """What is unknown, 0, is allowed only where nothing is asked."""
    return wanted is None or (value > 0 and value in wanted)


def allowed_counts(wanted: Range, group: int, limit: int) -> range:
    first = max(group, int(wanted.low) + -int(wanted.low) % group)
    return range(first, int(min(wanted.high, limit)) + 1, group)


def _fewest_for_host(demand: Demand, stock: Stock, counts: range) -> int | None:
    if not (demand.cpus or demand.memory_gb):
        return counts[0]
    position = _first_with_enough(demand, stock, counts)
    if position == len(counts):
        return None
    count = counts[position]
    fits = _allows(demand.cpus, stock.cpus_with(count))
    return count if fits and _allows(demand.memory_gb, stock.memory_mib_with(count) / 1024) else None


def _first_with_enough(demand: Demand, stock: Stock, counts: range) -> int:
    cpus = demand.cpus.low if demand.cpus else 0
    memory_mib = demand.memory_gb.low * 1024 if demand.memory_gb else 0

    def is_enough(count: int) -> bool:
        return stock.cpus_with(count) >= cpus and stock.memory_mib_with(count) >= memory_mib

    return bisect.bisect_left(counts, True, key=is_enough) if is_enough(counts[-1]) else len(counts)
