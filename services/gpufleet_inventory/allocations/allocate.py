"""One `gpufleet allocate`: accelerators of the first host that gives them."""

import copy

from gpufleet.common.v1.allocation_pb2 import Allocation
from gpufleet.inventory.v1.allocation_service_pb2 import AllocateRequest
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.scheduling import allocation_ids
from gpufleet_inventory.scheduling.assignments import Outcome
from gpufleet_inventory.scheduling.delivery import Delivery
from gpufleet_inventory.scheduling.dispatcher import RefusedError
from gpufleet_inventory.scheduling.requests import AllocationRequest, Refusals
from gpufleet_inventory.scheduling.shim_calls import is_silence
from gpufleet_rpc import errors, logs
from gpufleet_rpc.progress import ProgressStream

MAX_REFUSALS = 64

log = logs.logger("inventory")


def request_key(asked: AllocateRequest, principal: Principal) -> str:
    """Each user has request ids of their own. No request id holds a tab."""
    return f"{principal.user_name}\t{asked.request_id}" if principal.user else asked.request_id


class Allocate:
    """The dispatcher's work for one Allocate call. It leaves the allocation in `made`."""

    def __init__(
        self, asked: AllocateRequest, principal: Principal, caller: ProgressStream[Allocation]
    ) -> None:
        self.max_refusals = MAX_REFUSALS
        self.made = Allocation()
        self._origin, self._asked = asked.origin, copy.deepcopy(asked)
        self._asked.ClearField("origin")
        self._asked.owner = principal.owner(asked.owner)
        self._request_id, self._asked.request_id = asked.request_id, request_key(asked, principal)
        self._principal, self._caller = principal, caller

    def request(self, refusals: Refusals) -> AllocationRequest:
        allocation_id = allocation_ids.new(self._asked)
        return AllocationRequest(
            allocation_id, self._asked, self._origin, refusals, self._principal.requester
        )

    def is_wanted(self) -> bool:
        return self._caller.is_heard

    async def carry_out(self, delivery: Delivery) -> None:
        [part] = delivery.parts
        host, allocation_id = part.host, part.assignment.name
        try:
            self.made = await self._allocate(delivery)
        except errors.GpufleetError as error:
            if delivery.outcome(part) is Outcome.IN_DOUBT:
                raise
            # A user's repeat was not planned, so the shim gives it nothing new. The host may well have room.
            is_unplanned = delivery.is_repeat and self._principal.user
            raise RefusedError({} if is_unplanned else {host.name: error}) from None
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
                f"Repeat the request with the request id {self._request_id}, or release it. {error}"
            ) from None
