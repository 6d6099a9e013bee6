"""Which accelerators each of a project's containers gets."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet_drivers import vendors
from gpufleet_drivers.platforms import NVIDIA
from gpufleet_offers.choosing import spec_of
from gpufleet_rpc.errors import GpufleetError
from gpufleet_shim.holds import Holds


@dataclass
class Share:
    """One claim of one container."""

    request: GpuRequest
    # What the same claim has in the container that is there now.
    before: list[Accelerator] = field(default_factory=list)
    accelerators: list[Accelerator] = field(default_factory=list)

    def for_nvidia(self) -> "Share":
        request = vendors.for_nvidia(self.request, spec_of(self.request).vendor)
        if request == self.request:
            return self
        return Share(request, [each for each in self.before if each.vendor == NVIDIA])


def assign(
    holds: Holds, shares: Sequence[Share], project: str, blocks: int, reserved: Collection[str]
) -> None:
    """Fills in the shares. `reserved` stay with containers of the project that are left as they are."""
    held = {each.id for each in holds.held_by(project)}

    def choose(request: GpuRequest, taken: Collection[str]) -> list[Accelerator]:
        return holds.choose(request, blocks=blocks, project=project, taken=taken)

    def can_keep(share: Share, taken: set[str]) -> bool:
        """What it holds it keeps, even if that is unhealthy by now. What it gave back must be idle."""
        ids = _ids(share.before)
        if not ids or ids & taken:
            return False
        try:
            return ids <= held or bool(choose(GpuRequest(accelerator_ids=ids), taken))
        except GpufleetError:
            return False

    def choose_or_keep(share: Share, taken: set[str]) -> list[Accelerator]:
        try:
            return choose(share.request, taken)
        except GpufleetError:
            if can_keep(share, taken):
                return share.before
            raise

    shared = set(reserved)
    for share in shares:
        if share.request.accelerator_ids:
            share.accelerators = choose_or_keep(share, set())
            shared |= _ids(share.accelerators)
    counted = [each for each in shares if not (each.request.accelerator_ids or each.request.all)]
    private: set[str] = set()
    for share in counted:
        if can_keep(share, shared | private):
            share.accelerators = share.before
            private |= _ids(share.accelerators)
    for share in counted:
        if not share.accelerators:
            share.accelerators = choose(share.request, shared | private)
            private |= _ids(share.accelerators)
    for share in shares:
        if share.request.all:
            share.accelerators = choose_or_keep(share, private | set(reserved))


def _ids(accelerators: list[Accelerator]) -> set[str]:
    return {each.id for each in accelerators}
