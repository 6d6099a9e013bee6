"""Works out which of a pool's devices each pod holds.

Where the cluster does not say, pods fill the devices in order.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gpufleet.common.v1.usage_pb2 import HOLDER_KIND_POD, AcceleratorUsage, Holder
from gpufleet.inventory.v1.kubernetes_pb2 import NodeResource
from gpufleet_kubernetes import hami, resources
from gpufleet_kubernetes.devices import Device
from gpufleet_kubernetes.pods import Claim
from gpufleet_kubernetes.pools import Amount, Pool

_MAX_HOLDERS = 32


@dataclass
class _Use:
    device: Device
    capacity: int
    taken: int = 0
    memory: int = 0
    cores: int = 0
    holders: list[str] = field(default_factory=list)

    @property
    def free(self) -> int:
        """A shared card that has no memory or cores left takes no further pod, whatever its shares."""
        is_full = 0 < self.device.memory <= self.memory or (self.device.cores or hami.ALL_CORES) <= self.cores
        return 0 if is_full else max(0, self.capacity - self.taken)

    def take(self, pod: str, units: int) -> None:
        self.taken += units
        if pod not in self.holders[:_MAX_HOLDERS]:
            self.holders.append(pod)


def assign(
    pool: Pool, claims: Iterable[Claim], amounts: Mapping[str, Amount], *, is_known: bool
) -> list[AcceleratorUsage]:
    """Also sets the resource's `requested` and `free`. Unless use `is_known`, it lists only held devices."""
    resource = pool.resource
    devices = {device.id: device for device in pool.devices}
    uses = {
        device.id: _Use(
            device, resource.replicas, taken=int(bool(device.holders)), holders=list(device.holders)
        )
        for device in map(devices.__getitem__, resource.accelerator_ids)
    }
    requested = sum(use.taken for use in uses.values()) + _place(pool, claims, amounts, uses)
    if is_known:
        resource.requested = min(requested, 2**32 - 1)
    if pool.named or any(use.memory or use.cores for use in uses.values()):
        resource.free.extend(use.free for use in uses.values())
    return [
        AcceleratorUsage(
            accelerator_id=use.device.id,
            holders=[Holder(kind=HOLDER_KIND_POD, name=pod) for pod in use.holders[:_MAX_HOLDERS]],
        )
        for use in uses.values()
        if is_known or use.holders
    ]


def _place(
    pool: Pool, claims: Iterable[Claim], amounts: Mapping[str, Amount], uses: Mapping[str, _Use]
) -> int:
    """Returns how many of the resource the pods ask for. Those whose cards are told go first."""
    resource, requested = pool.resource, 0
    claims, by_card = sorted(claims, key=lambda claim: (not claim.shares, claim.pod)), uses
    if not pool.named:
        # The node does not name its cards, so those that pods name stand for the first.
        own = (claim for claim in claims if claim.requests.get(resource.name))
        named = sorted({share.card for claim in own for share in claim.shares})
        by_card = dict(zip(named, uses.values(), strict=False))
    for claim in claims:
        if shares := [share for share in claim.shares if share.card in by_card]:
            for share in shares:
                by_card[share.card].take(claim.pod, 1)
                by_card[share.card].memory += share.memory
                by_card[share.card].cores += share.cores
            requested += len(shares)
            continue
        units, cards = (
            _units(claim, resource, amounts),
            sum(claim.requests.get(name, 0) for name in pool.aliases),
        )
        requested += units + cards * resource.replicas
        for use in [use for use in uses.values() if not use.taken][:cards]:
            use.take(claim.pod, resource.replicas)
        for use in uses.values():
            if taken := min(units, use.free):
                use.take(claim.pod, taken)
                units -= taken
    return requested


def _units(claim: Claim, resource: NodeResource, amounts: Mapping[str, Amount]) -> int:
    if resource.name not in resources.NEURON_DEVICES:
        return claim.requests.get(resource.name, 0)
    chips = sum(claim.requests.get(name, 0) for name in resources.NEURON_DEVICES)
    if cores := amounts.get(resources.NEURON_CORES):
        chips += -(-claim.requests.get(resources.NEURON_CORES, 0) * resource.capacity // cores.capacity)
    return chips
