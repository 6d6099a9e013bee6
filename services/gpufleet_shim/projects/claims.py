"""Chooses the accelerators of each of a project's containers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.project_pb2 import Service
from gpufleet_drivers import vendors
from gpufleet_drivers.platforms import NVIDIA
from gpufleet_offers.choosing import spec_of
from gpufleet_rpc.errors import GpufleetError
from gpufleet_shim.devices import watchers
from gpufleet_shim.devices.allocator import Allocator


@dataclass
class Claim:
    """One claim of one container."""

    request: GpuRequest
    # It only watches its accelerators, and holds none.
    watches: bool = False
    # What the same claim has in the container that is there now.
    before: list[Accelerator] = field(default_factory=list)
    accelerators: list[Accelerator] = field(default_factory=list)

    def for_nvidia(self) -> "Claim":
        request = vendors.for_nvidia(self.request, spec_of(self.request).vendor)
        if request == self.request:
            return self
        return Claim(request, self.watches, [gpu for gpu in self.before if gpu.vendor == NVIDIA])


def assign(
    allocator: Allocator,
    claims: Sequence[Claim],
    project: str,
    *,
    user_name: str,
    blocks: int,
    planned: Collection[str],
    kept: Collection[str],
    inherited: Collection[str],
) -> None:
    """Fills in the claims. `kept` stay with containers of the project that are left as they are.

    `inherited` are as in `Allocator.choose`.
    """
    for claim in claims:
        if claim.watches:
            claim.accelerators = watchers.choose(allocator.info, claim.request, _ids(claim.before))
    claims = [claim for claim in claims if not claim.watches]
    held = {accelerator.id for accelerator in allocator.held_by(project)}
    reserved = allocator.reserved_for(user_name)

    def choose(request: GpuRequest, taken: Collection[str]) -> list[Accelerator]:
        return allocator.choose(
            request,
            blocks=blocks,
            project=project,
            user_name=user_name,
            taken=taken,
            planned=planned,
            inherited=inherited,
        )

    def can_keep(claim: Claim, taken: set[str]) -> bool:
        """What it holds it keeps, even if that is unhealthy by now. What it gave back must be idle."""
        ids = _ids(claim.before)
        if not ids or ids & taken:
            return False
        try:
            return ids <= held or bool(choose(GpuRequest(accelerator_ids=ids), taken))
        except GpufleetError:
            return False

    def choose_or_keep(claim: Claim, taken: set[str]) -> list[Accelerator]:
        try:
            return choose(claim.request, taken)
        except GpufleetError:
            if can_keep(claim, taken):
                return claim.before
            raise

    shared = set(kept)
    for claim in claims:
        if claim.request.accelerator_ids:
            claim.accelerators = choose_or_keep(claim, set())
            shared |= _ids(claim.accelerators)
    counted = [claim for claim in claims if not (claim.request.accelerator_ids or claim.request.all)]
    private: set[str] = set()
    for claim in counted:
        # What it gave back goes after what its user has reserved.
        has_better = not _ids(claim.before) <= held | reserved and reserved - shared - private
        if not has_better and can_keep(claim, shared | private):
            claim.accelerators = claim.before
            private |= _ids(claim.accelerators)
    for claim in counted:
        if not claim.accelerators:
            claim.accelerators = choose(claim.request, shared | private)
            private |= _ids(claim.accelerators)
    for claim in claims:
        if claim.request.all:
            claim.accelerators = choose_or_keep(claim, private | set(kept))


def notes(service: Service, granted: Sequence[Sequence[Accelerator]]) -> list[str]:
    """What to say of a new container that takes more, or holds less, than its file suggests."""
    if service.watch_only:
        return [f"{service.name} only watches its GPUs, and holds none."] if any(granted) else []
    return [
        f"{service.name} holds all {len(gpus)} GPUs that it can have here, so no other work gets them. To "
        "ask for one, give it `gpus: [{count: 1}]`. If it only watches them, add `x-gpu-watch: true`."
        for claim, gpus in zip(service.gpus, granted, strict=True)
        if claim.request.all and len(gpus) > 1
    ]


def _ids(accelerators: list[Accelerator]) -> set[str]:
    return {accelerator.id for accelerator in accelerators}
