"""The inventory's AllocationService. It chooses a host and writes that down; the shim decides."""

import asyncio
import copy
import os
import weakref

import tenacity

from gpufleet.common.v1.allocation_pb2 import Allocation
from gpufleet.inventory.v1 import allocation_service_pb2 as api
from gpufleet.inventory.v1.allocation_service_pb2 import Placement
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, Instance
from gpufleet.shim.v1 import workload_service_pb2 as workload
from gpufleet_inventory.allocations.placements import Placements
from gpufleet_inventory.auth.intents import Intents
from gpufleet_inventory.hosts.dialing import Dialer, Route
from gpufleet_inventory.scheduling import placing
from gpufleet_inventory.store.event_kinds import Kind
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_offers import choosing
from gpufleet_rpc import errors, logs, paging, request_ids
from gpufleet_rpc.handlers import Reply

ASKING_SECONDS = 25.0
# Only these prove that the shim has made nothing, and never will.
_REFUSALS = (
    errors.FailedPreconditionError,
    errors.InvalidArgumentError,
    errors.NotFoundError,
    errors.ResourceExhaustedError,
)
_SILENCES = (errors.UnavailableError, errors.DeadlineExceededError)

log = logs.logger("inventory")


class Allocations:
    def __init__(self, store: StateStore, placer: placing.Placer, dialer: Dialer, intents: Intents) -> None:
        self._cache = store.cache
        self._intents = intents
        self._placer = placer
        self._dialer = dialer
        self._placements = Placements(store, self._may_be_held)
        self._in_progress: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def ListAllocations(self, request: api.ListAllocationsRequest) -> Reply:
        held = {
            f"{instance.name} {each.id}": _on(instance, each)
            for instance in self._cache
            for each in instance.usage.allocations
        }
        allocations, next_page_token = paging.page(held, request)
        return api.ListAllocationsResponse(allocations=allocations, next_page_token=next_page_token)

    async def Allocate(self, request: api.AllocateRequest) -> Reply:
        request_ids.check(request.request_id)
        choosing.spec_of(request.gpu)
        request.request_id = request.request_id or request_ids.new()
        async with self._in_progress.setdefault(request.request_id, asyncio.Lock()):
            return api.AllocateResponse(allocation=await self._allocate(request))

    async def Release(self, request: api.ReleaseRequest) -> Reply:
        instance = await self._holder_of(request.id)
        if instance is None:
            raise errors.NotFoundError(
                f"There is no allocation {errors.quoted(request.id)}. `gpufleet allocations` lists them."
            )
        async with (
            self._dialer.connect(Route.to(instance)) as shim,
            self._intents.during(request.id, Kind.RELEASED),
        ):
            await shim.call(
                "Release", workload.ReleaseRequest(allocation_id=request.id), workload.ReleaseResponse
            )
        await self._cache.until(instance.id, lambda now: not _holds(now, request.id))
        log.info("released", allocation=request.id, instance=instance.name)
        return api.ReleaseResponse()

    async def SetCordon(self, request: api.SetCordonRequest) -> Reply:
        instance = self._cache.find(request.name)
        placing.require(instance, "cordon")
        asked = workload.SetCordonRequest(
            accelerator_id=request.accelerator_id,
            cordoned=request.cordoned,
            reason=request.reason,
            request_id=request.request_id,
        )
        kind = Kind.CORDONED if asked.cordoned else Kind.UNCORDONED
        async with self._dialer.connect(Route.to(instance)) as shim, self._intents.during(instance.id, kind):
            await shim.call("SetCordon", asked, workload.SetCordonResponse)
        await self._cache.until(
            instance.id, lambda now: _is_cordoned(now, asked.accelerator_id) == asked.cordoned
        )
        return api.SetCordonResponse()

    async def _holder_of(self, allocation_id: str) -> Instance | None:
        """A placement spares a search of the fleet, and knows of what is not reported yet."""
        placement = await self._placements.of_allocation(allocation_id)
        if placement and (asked := self._cache.by_id(placement.instance_id)):
            return asked
        return next((each for each in self._cache if _holds(each, allocation_id)), None)

    async def _allocate(self, request: api.AllocateRequest) -> Allocation:
        refusals: dict[str, errors.GpufleetError] = {}
        while True:
            placement = await self._placement_for(request, refusals)
            if placement.request != request:
                raise errors.InvalidArgumentError(
                    f"The request id {request.request_id} was used for another request."
                )
            try:
                async with self._intents.during(placement.allocation_id, Kind.ALLOCATED):
                    return await self._ask(placement)
            except _REFUSALS as refusal:
                refusals[placement.instance_id] = refusal
                await self._placements.forget(placement)
                if isinstance(refusal, errors.InvalidArgumentError):
                    raise

    async def _placement_for(
        self, request: api.AllocateRequest, refusals: dict[str, errors.GpufleetError]
    ) -> Placement:
        if earlier := await self._placements.of_request(request.request_id):
            return earlier
        try:
            return await self._place(request, refusals)
        except _REFUSALS:
            # Another replica may have taken the last GPUs for this very request.
            if earlier := await self._placements.of_request(request.request_id):
                return earlier
            raise

    async def _place(
        self, request: api.AllocateRequest, refusals: dict[str, errors.GpufleetError]
    ) -> Placement:
        if request.instance:
            named = self._cache.find(request.instance)
            if request.fleet not in ("", named.fleet):
                raise errors.FailedPreconditionError(
                    f"{named.name} is not in the fleet {errors.quoted(request.fleet)}."
                )
            placing.require(named, "allocate")
            candidates = [named]
        else:
            candidates = await self._placer.candidates(request.gpu, fleet=request.fleet)
        for instance in candidates:
            if instance.id not in refusals and await self._answers(instance, refusals):
                placement = Placement(
                    name=request.request_id,
                    request=request,
                    instance_id=instance.id,
                    allocation_id=f"alloc-{os.urandom(8).hex()}",
                )
                placement.touch_time.GetCurrentTime()
                return await self._placements.save(placement)
        raise next(iter(refusals.values()), None) or await self._placer.shortage(
            request.gpu, fleet=request.fleet
        )

    async def _answers(self, instance: Instance, refusals: dict[str, errors.GpufleetError]) -> bool:
        """Once a shim is asked there is no going elsewhere, so one that is down is found out before."""
        try:
            async with self._dialer.connect(Route.to(instance)) as shim:
                await shim.ping(placing.PING_SECONDS)
        except errors.GpufleetError as error:
            refusals[instance.id] = errors.FailedPreconditionError(f"Nothing was allocated. {error}")
            return False
        return True

    async def _ask(self, placement: Placement) -> Allocation:
        instance, request = self._cache.by_id(placement.instance_id), placement.request
        if instance is None:
            raise errors.NotFoundError("The host that was asked has been removed from the inventory.")
        asked = workload.AllocateRequest(
            allocation_id=placement.allocation_id,
            gpu=request.gpu,
            owner=request.owner,
            lifetime=request.lifetime if request.HasField("lifetime") else None,
            blocks=instance.blocks,
        )
        try:
            async for attempt in tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception_type(_SILENCES),
                wait=tenacity.wait_random_exponential(0.1, max=2),
                stop=tenacity.stop_after_delay(ASKING_SECONDS),
                reraise=True,
            ):
                with attempt:
                    async with self._dialer.connect(Route.to(instance)) as shim:
                        made = (await shim.call("Allocate", asked, workload.AllocateResponse)).allocation
        except _SILENCES as silence:
            raise errors.DeadlineExceededError(
                f"{instance.name} was asked and has not answered, so {placement.allocation_id} may exist. "
                f"Repeat the request with the request id {placement.name}, or release it. {silence}"
            ) from None
        if not made.ended:
            await self._cache.until(instance.id, lambda now: _holds(now, made.id))
            log.info("allocated", allocation=made.id, instance=instance.name, owner=made.owner)
        return _on(instance, made)

    def _may_be_held(self, placement: Placement) -> bool:
        if placement.name in self._in_progress:
            return True
        instance = self._cache.by_id(placement.instance_id)
        is_silent = instance is not None and instance.status != INSTANCE_STATUS_ONLINE
        return is_silent or (instance is not None and _holds(instance, placement.allocation_id))


def _holds(instance: Instance, allocation_id: str) -> bool:
    return any(each.id == allocation_id for each in instance.usage.allocations)


def _is_cordoned(instance: Instance, name: str) -> bool:
    ids = {each.id for each in choosing.named(instance.info.accelerators, name)}
    uses = [each for each in instance.usage.accelerators if each.accelerator_id in ids]
    return any(each.cordon_reason for each in uses) if name else bool(instance.usage.cordon_reason)


def _on(instance: Instance, allocation: Allocation) -> Allocation:
    placed = copy.deepcopy(allocation)
    placed.instance = instance.name
    return placed
