"""Which instances could take a request for accelerators, best first."""

import itertools
from collections.abc import Callable, Iterator

from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, Instance
from gpufleet_inventory.store.derived_index import DerivedIndex
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_offers import choosing, search, topology
from gpufleet_offers.capacity import Capacity
from gpufleet_offers.devices import devices
from gpufleet_offers.index import Index
from gpufleet_offers.near_misses import near_misses
from gpufleet_offers.spec import Demand, GpuSpec
from gpufleet_rpc import errors

# So many of the best fits are compared by their links, and tried.
MAX_CANDIDATES = 64
PING_SECONDS = 3.0
_MOST_EXPLAINED = 3


def require(instance: Instance, capability: str) -> None:
    """Raises unless the instance's shim can be asked for this now."""
    name = instance.name
    if instance.HasField("kubernetes"):
        remedy = "`kubectl cordon`" if capability == "cordon" else "a pod"
        refusal = f"{name} is a Kubernetes node, and its accelerators are left to Kubernetes. Use {remedy}."
    elif instance.observe_only and capability in ("allocate", "containers"):
        refusal = f"{name} is only observed, and its accelerators are handed out elsewhere."
    elif instance.status != INSTANCE_STATUS_ONLINE:
        refusal = f"{name} is not online. {instance.status_message}".strip()
    elif capability not in instance.info.capabilities:
        refusal = f"The shim on {name} is too old for this. Upgrade gpufleet there, as `gpufleet apply` does."
    elif not (instance.certificate.name or instance.address.startswith("unix:")):
        refusal = (
            f"{name} is reached over plain TCP, which only reads. Have it join: see `gpufleet join --help`."
        )
    else:
        return
    raise errors.FailedPreconditionError(refusal)


class Placer:
    def __init__(self, cache: InstanceCache, offers: DerivedIndex[Index]) -> None:
        self._cache = cache
        self._offers = offers

    async def candidates(
        self,
        request: GpuRequest,
        *,
        fleet: str = "",
        capability: str = "allocate",
        only: Callable[[Instance], bool] | None = None,
    ) -> list[Instance]:
        likely = filter(only, await self._likely(request, fleet))
        able = (each for each in likely if not _refusal(each, request, capability))
        fitting = list(itertools.islice(able, MAX_CANDIDATES))
        return sorted(fitting, key=lambda each: _rank(each, request))

    async def shortage(
        self, request: GpuRequest, *, fleet: str = "", capability: str = "allocate"
    ) -> errors.GpufleetError:
        """Why there are no candidates."""
        nearest = list(itertools.islice(await self._likely(request, fleet), _MOST_EXPLAINED))
        by_kind = (await self._offers.current()).by_kind(fleet)
        if request.accelerator_ids and not nearest:
            ids = ", ".join(map(errors.quoted, request.accelerator_ids[:3]))
            return errors.NotFoundError(f"No instance has {ids}. `gpufleet host show` lists a host's ids.")
        told = [str(_refusal(each, request, capability) or "") for each in nearest]
        for miss in [] if told else near_misses(by_kind, Demand(_counted(request)))[:_MOST_EXPLAINED]:
            is_held = {reason.code for reason in miss.reasons} <= {"busy", "unusable"}
            held = _refusal(self._cache.find(miss.instance), request, capability) if is_held else None
            told.append(str(held or f"{miss.instance}: {'; '.join(each.message for each in miss.reasons)}."))
        why = (
            " ".join(dict.fromkeys(told))
            or f"{'That' if fleet else 'The'} fleet has no supported accelerator."
        )
        return errors.ResourceExhaustedError(f"No host can take this now. {why}")

    async def _likely(self, request: GpuRequest, fleet: str) -> Iterator[Instance]:
        """Use it up before the next `await`."""
        demand = Demand(_counted(request))
        if request.accelerator_ids:
            first = request.accelerator_ids[0]
            of_fleet = (
                entry.instance for entry in self._cache.after_name("") if fleet in ("", entry.instance.fleet)
            )
            return (each for each in of_fleet if choosing.named(each.info.accelerators, first))
        matches = sorted(search.matches((await self._offers.current()).by_kind(fleet), demand), key=_fit)
        names = dict.fromkeys(entry.instance for _, _, entries in matches for entry in entries)
        return (self._cache.find(name) for name in names if self._cache.is_taken(name))


def _counted(request: GpuRequest) -> GpuSpec:
    spec = choosing.spec_of(request)
    return (
        GpuSpec(spec.vendor, spec.names, spec.memory_gb) if request.all or request.accelerator_ids else spec
    )


def _fit(match: tuple[Capacity, int, object]) -> tuple[int, ...]:
    """Real, sound and whole cards first, on a host that need not be broken into, small before large."""
    capacity, count, _ = match
    breaks_a_whole_host = count < capacity.idle == capacity.usable
    kind, health_rank = capacity.kind, capacity.health_rank_with(count)
    return (
        capacity.simulated,
        health_rank,
        bool(kind.profile),
        breaks_a_whole_host,
        kind.nominal_memory_gb,
        capacity.idle,
    )


def _rank(instance: Instance, request: GpuRequest) -> tuple[int, ...]:
    ids = [each.id for each in choosing.choose(instance, request)]
    health_rank = max(
        (each.health_rank for each in devices(instance) if each.accelerator.id in ids), default=0
    )
    matrix = topology.link_scores(ids, instance.info.links)
    is_slow = any(matrix[one][other] < topology.FAST_LINK for one in range(len(ids)) for other in range(one))
    return instance.simulated, health_rank, is_slow


def _refusal(instance: Instance, request: GpuRequest, capability: str) -> errors.GpufleetError | None:
    try:
        require(instance, capability)
        choosing.choose(instance, request)
    except errors.GpufleetError as error:
        return error
    return None
