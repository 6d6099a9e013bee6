"""Spreads pods' requests over a node's devices. Kubernetes tells how many are held, and not which."""

from collections.abc import Iterable, Mapping

from gpufleet.common.v1.usage_pb2 import HOLDER_KIND_POD, AcceleratorUsage
from gpufleet.inventory.v1.kubernetes_pb2 import NodeResource
from gpufleet_kubernetes import resources
from gpufleet_kubernetes.pods import Claim
from gpufleet_kubernetes.pools import Amount

_MAX_HOLDERS = 32


def assign(
    resource: NodeResource, claims: Iterable[Claim], amounts: Mapping[str, Amount]
) -> list[AcceleratorUsage]:
    """Also sets `resource.requested`."""
    devices = [AcceleratorUsage(accelerator_id=each) for each in resource.accelerator_ids]
    taken = 0
    for claim in sorted(claims, key=lambda claim: claim.pod):
        if units := _units(claim, resource, amounts):
            first, last = taken // resource.replicas, (taken + units - 1) // resource.replicas
            for device in devices[first : last + 1]:
                if len(device.holders) < _MAX_HOLDERS:
                    device.holders.add(kind=HOLDER_KIND_POD, name=claim.pod)
            taken += units
    resource.requested = min(taken, 2**32 - 1)
    return devices


def _units(claim: Claim, resource: NodeResource, amounts: Mapping[str, Amount]) -> int:
    if resource.name not in resources.NEURON_DEVICES:
        return claim.requests.get(resource.name, 0)
    chips = sum(claim.requests.get(name, 0) for name in resources.NEURON_DEVICES)
    if cores := amounts.get(resources.NEURON_CORES):
        chips += -(-claim.requests.get(resources.NEURON_CORES, 0) * resource.capacity // cores.capacity)
    return chips
