"""The devices of an instance that are there for work, and which of them are idle."""

import enum
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.health_pb2 import HEALTH_STATUS_DEGRADED
from gpufleet.inventory.v1 import kubernetes_pb2 as kubernetes
from gpufleet.inventory.v1.instance_pb2 import Instance

_Sharing: TypeAlias = kubernetes.Sharing.ValueType
IN_SHARES = (kubernetes.SHARING_TIME_SLICING, kubernetes.SHARING_MPS)


class Kind(NamedTuple):
    """What a GPU spec chooses by. Accelerators of different kinds never go together. Empty is unknown."""

    vendor: str
    name: str
    nominal_memory_gb: int
    profile: str
    sharing: _Sharing
    display_only: bool = False


class Standing(enum.IntEnum):
    """The order in which idle accelerators go out."""

    SOUND = 0
    DEGRADED = 1
    FAILED_LATELY = 2


class Device(NamedTuple):
    accelerator: Accelerator
    kind: Kind
    # Its free shares. One that is not shared has one while it is idle.
    free: int
    standing: Standing

    @property
    def card(self) -> str:
        own = self.accelerator
        return own.parent_id or (own.profile and own.pci_address) or own.id


def devices(instance: Instance) -> Iterator[Device]:
    """Leaves out cards that are split into slices, a display's integrated GPU, and what is unsupported."""
    held = {each.accelerator_id for each in instance.usage.accelerators if each.holders}
    cordoned = {each.accelerator_id for each in instance.usage.accelerators if each.cordon_reason}
    is_closed = bool(instance.usage.cordon_reason)
    split = {each.parent_id for each in instance.info.accelerators if each.parent_id}
    scheduled = dict(_scheduled(instance.kubernetes))
    unsound = {
        each.accelerator_id: Standing.FAILED_LATELY if each.faults else Standing.DEGRADED
        for each in instance.health.accelerators
        if each.status >= HEALTH_STATUS_DEGRADED or each.faults
    }
    for each in instance.info.accelerators:
        # A node does not always tell which card its slices are of. That card is behind no resource.
        is_aside = each.integrated or each.unsupported or (scheduled and each.id not in scheduled)
        if each.id in split or (is_aside and not each.allocatable):
            continue
        alone = kubernetes.SHARING_VGPU if each.virtual else kubernetes.SHARING_NONE
        sharing, free = scheduled.get(each.id, (alone, 1))
        if (
            not each.allocatable
            or is_closed
            or each.id in cordoned
            or (each.id in held and sharing not in IN_SHARES)
        ):
            free = 0
        kind = Kind(each.vendor, each.name, each.nominal_memory_gb, each.profile, sharing, each.display_only)
        standing = Standing.SOUND
        if unsound:
            standing = max(unsound.get(each.id, standing), unsound.get(each.parent_id, standing))
        yield Device(each, kind, free, standing)


def _scheduled(node: kubernetes.KubernetesNode) -> Iterator[tuple[str, tuple[_Sharing, int]]]:
    """Where Kubernetes does not tell which shares are taken, filling card after card promises least."""
    for resource in node.resources:
        replicas = resource.replicas or 1
        for number, accelerator_id in enumerate(resource.accelerator_ids):
            first = max(number * replicas, resource.requested)
            end = min((number + 1) * replicas, resource.allocatable)
            free = resource.free[number] if resource.free else max(0, end - first)
            yield accelerator_id, (resource.sharing, free)
