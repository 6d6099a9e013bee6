"""Joins ResourceSlices and ResourceClaims into each node's devices."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction

from gpufleet.common.v1.accelerator_pb2 import GpuDriver
from gpufleet_kubernetes import fields
from gpufleet_kubernetes.devices import Device
from gpufleet_kubernetes.dialects import Description
from gpufleet_kubernetes.fields import Object
from gpufleet_kubernetes.slices import VENDORS, Entry, Slice

# By driver, pool and device.
_Holders = Mapping[tuple[str, str, str], list[str]]


@dataclass(frozen=True, slots=True)
class ResourceClaim:
    """The parts of a Kubernetes ResourceClaim that say which pods hold which devices."""

    # The pods that it is reserved for, or else the claim itself, as `namespace/name`.
    holders: tuple[str, ...]
    # The driver, pool and name of each.
    devices: tuple[tuple[str, str, str], ...]


@dataclass
class Published:
    """One node's devices and their use, as Dynamic Resource Allocation reports them."""

    # By driver.
    devices: dict[str, list[Device]] = field(default_factory=dict)
    gpu_driver: GpuDriver | None = None
    is_use_known: bool = False
    # Set if the claims were asked for in vain.
    why_unknown: str = ""


def claim_of(item: Object) -> ResourceClaim | None:
    """None unless it is allocated an accelerator. Admin access is for monitors, and holds nothing."""
    status = fields.section(item, "status")
    results = map(fields.texts, fields.entries(fields.section(status, "allocation", "devices"), "results"))
    devices = tuple(
        (result["driver"], result.get("pool", ""), result.get("device", ""))
        for result in results
        if result.get("driver") in VENDORS and result.get("adminAccess") != "true"
    )
    metadata = fields.section(item, "metadata")
    users = ({**metadata, "name": consumer.get("name")} for consumer in fields.entries(status, "reservedFor"))
    holders = tuple(fields.name_of({"metadata": user}) for user in users) or (fields.name_of(item),)
    return ResourceClaim(holders, devices) if devices else None


def by_node(
    nodes: Collection[str],
    slices: Iterable[Slice],
    claims: Iterable[ResourceClaim] | None,
    why_unknown: str = "",
) -> dict[str, Published]:
    """Leaves out the nodes that have no slice. Without `claims`, use is unknown."""
    holders: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for claim in claims or ():
        for device in claim.devices:
            holders[device] += claim.holders
    pools = defaultdict(list)
    for resource_slice in slices:
        if resource_slice.node in nodes:
            pools[resource_slice.node, resource_slice.driver, resource_slice.pool].append(resource_slice)
    found: dict[str, Published] = {}
    for (node, driver, _), pool in sorted(pools.items()):
        # While a driver replaces its slices, those of the last generation are still there.
        newest = max(resource_slice.generation for resource_slice in pool)
        current = [resource_slice for resource_slice in pool if resource_slice.generation == newest]
        own = found.setdefault(node, Published(is_use_known=claims is not None, why_unknown=why_unknown))
        own.devices.setdefault(driver, []).extend(_devices(current, holders))
        own.gpu_driver = next(
            (resource_slice.gpu_driver for resource_slice in current if resource_slice.gpu_driver),
            own.gpu_driver,
        )
    return found


def _devices(pool: list[Slice], holders: _Holders) -> Iterator[Device]:
    driver, pool_name = pool[0].driver, pool[0].pool
    entries = [
        replace(
            entry, device=replace(entry.device, holders=_unique(holders.get((driver, pool_name, name), [])))
        )
        for name, entry in {
            entry.name: entry for resource_slice in pool for entry in resource_slice.entries
        }.items()
    ]
    entries.sort(key=lambda entry: (len(entry.name), entry.name))
    counters = {key: amount for resource_slice in pool for key, amount in resource_slice.counters.items()}
    chosen = _disjoint(entries, counters)
    whole = {
        candidate.card: candidate.device
        for candidate in entries
        if not (candidate.device.model.profile or candidate.device.is_for_vms)
    }
    for entry in (candidate for candidate in entries if candidate.name in chosen):
        model = entry.device.model
        if model.profile and entry.card and VENDORS[driver] == "nvidia":
            unlisted = Device(f"{driver}/{entry.card[:63]}", Description(model.product, model.name))
            yield replace(entry.device, card=whole.get(entry.card, unlisted))
        else:
            yield entry.device


def _disjoint(entries: list[Entry], counters: Mapping[tuple[str, str], Fraction]) -> set[str]:
    """The names of devices that can all be had at once: those that are held, and the largest that fit."""

    def precedence(entry: Entry) -> tuple[int, ...]:
        device, model = entry.device, entry.device.model
        is_part = bool(model.profile)
        return not device.holders, device.is_for_vms, not device.is_usable, is_part, -(model.memory_mib or 0)

    left, chosen = dict(counters), set()
    for entry in sorted(entries, key=precedence):
        # A counter that no slice declares is enough for one device.
        after = {key: left.get(key, amount) - amount for key, amount in entry.counters.items()}
        if entry.device.holders or min(after.values(), default=0) >= 0:
            left |= after
            chosen.add(entry.name)
    return chosen


def _unique(names: list[str]) -> tuple[str, ...]:
    return tuple(sorted(set(names)))
