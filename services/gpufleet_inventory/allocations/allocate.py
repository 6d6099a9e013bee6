"""One `gpufleet allocate`: accelerators of the first host that gives them."""

import copy

from gpufleet.common.v1.allocation_pb2 import Allocation
from gpufleet.inventory.v1.allocation_service_pb2 import AllocateRequest
from gpufleet_inventory.auth.intents import Intents
from gpufleet_inventory.scheduling import allocation_ids
from gpufleet_inventory.scheduling.assignments import Outcome
from gpufleet_inventory.scheduling.delivery import Delivery
from gpufleet_inventory.scheduling.dispatcher import RefusedError
from gpufleet_inventory.scheduling.requests import AllocationRequest, Refusals
from gpufleet_inventory.scheduling.shim_calls import is_silence
from gpufleet_inventory.store.event_kinds import Kind
from gpufleet_rpc import errors, logs
from gpufleet_rpc.progress import ProgressStream

MAX_REFUSALS = 64

log = logs.logger("inventory")


class Allocate:
    """The dispatcher's work for one Allocate call. It leaves the allocation in `made`."""

    def __init__(self, asked: AllocateRequest, intents: Intents, caller: ProgressStream[Allocation]) -> None:
        self.max_refusals = MAX_REFUSALS
        self.made = Allocation()
        self._origin, self._asked = asked.origin, copy.deepcopy(asked)
        self._asked.ClearField("origin")
        self._intents, self._caller = intents, caller

    def request(self, refusals: Refusals) -> AllocationRequest:
        return AllocationRequest(allocation_ids.new(self._asked), self._asked, self._origin, refusals)

    def is_wanted(self) -> bool:
        return self._caller.is_heard

    async def carry_out(self, delivery: Delivery) -> None:
        [part] = delivery.parts
        host, allocation_id = part.host, part.assignment.name
        try:
            async with self._intents.during(allocation_id, Kind.ALLOCATED):
                self.made = await self._allocate(delivery)
        except errors.GpufleetError as error:
            if delivery.outcome(part) is Outcome.IN_DOUBT:
                raise
            raise RefusedError({host.name: error}) from None
        self.made.instance = host.name
        if not self.made.ended:
            log.info("allocated", allocation=allocation_id, instance=host.name, owner=self.made.owner)

    async def _allocate(self, delivery: Delivery) -> Allocation:
        [part] = delivery.parts
        try:
            return await delivery.allocate(part, self._asked)
        except errors.GpufleetError as error:
            if not is_silence(error):
                raise
            raise errors.DeadlineExceededError(
                f"{part.host.name} was asked and has not answered, so {part.assignment.name} may exist. "
                f"Repeat the request with the request id {self._asked.request_id}, or release it. {error}"
            ) from None
