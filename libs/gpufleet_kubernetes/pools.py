"""Finds the devices behind a resource, which may count cards, shares of them or slices."""

import enum
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from gpufleet.inventory.v1 import kubernetes_pb2 as api
from gpufleet.inventory.v1.kubernetes_pb2 import NodeResource
from gpufleet_accelerators.limits import MAX_ACCELERATORS
from gpufleet_kubernetes import dialects, hami, resources, slices
from gpufleet_kubernetes.devices import Device
from gpufleet_kubernetes.dialects import Description, Labels
from gpufleet_kubernetes.fields import Object

# A node of two models often has twice the cards that its label counts, and seldom a higher multiple.
_FEWEST_UNLABELLED_SHARES = 3


@dataclass(frozen=True)
class Amount:
    """A node's capacity and allocatable count of one resource."""

    capacity: int
    allocatable: int


class Source(enum.IntEnum):
    """The kind of plugin or driver that advertises a pool.

    Where two hand out the same cards, the first describes them.
    """

    DRA = enum.auto()
    SHARING_PLUGIN = enum.auto()
    DEVICE_PLUGIN = enum.auto()
    VM_PLUGIN = enum.auto()


@dataclass(eq=False)
class Pool:
    """One resource and its devices."""

    resource: NodeResource
    source: Source
    models: list[Description]
    count: int
    # The devices that the cluster names. Of the rest it tells only how many there are.
    named: list[Device] = field(default_factory=list)
    # False if it is shared and nothing tells among how many cards. It has at least one.
    is_counted: bool = True
    # Set if the resource has more than the labels account for: their count of its cards.
    disputed_count: int = 0
    # Other resources that hand out the same devices.
    aliases: list[str] = field(default_factory=list)
    # Set by `list_devices`.
    devices: list[Device] = field(default_factory=list)

    @property
    def profile(self) -> str | None:
        return self.models[0].profile

    @property
    def is_for_vms(self) -> bool:
        return self.resource.sharing == api.SHARING_VIRTUAL_MACHINES

    def answers_to(self, resource: str) -> bool:
        return resource in (self.resource.name, *self.aliases)

    def may_overlap(self, other: "Pool") -> bool:
        """Intel's Gaudis and GPUs are different cards, and so are those that are bound to VFIO."""
        is_same_family = ("gaudi" in self.resource.name) == ("gaudi" in other.resource.name)
        return is_same_family and Source.VM_PLUGIN not in (self.source, other.source)

    def absorb(self, other: "Pool") -> None:
        """Takes in another resource for the same devices. What either finds unhealthy is out."""
        self.aliases.append(other.resource.name)
        unhealthy = (other.resource.capacity - other.resource.allocatable) // other.resource.replicas
        healthy = max(0, self.count - unhealthy) * self.resource.replicas
        self.resource.allocatable = min(self.resource.allocatable, healthy)

    def list_devices(self, limit: int) -> None:
        """Sets `devices` and the resource's ids. In those, the healthy and the held come first."""
        resource = self.resource
        unnamed = numbered(resource.name, self.models, self.count)[len(self.named) :]
        devices = {device.id: device for device in [*self.named, *unnamed][:limit]}
        for number, ranked in enumerate(
            sorted(devices.values(), key=lambda device: (not device.is_usable, not device.holders))
        ):
            resource.accelerator_ids.append(ranked.id)
            if ranked.is_usable and number * resource.replicas >= resource.allocatable:
                devices[ranked.id] = replace(ranked, is_healthy=False)
        self.devices = list(devices.values())


def of_resource(
    name: str, amounts: Mapping[str, Amount], models: list[Description], labels: Labels, annotations: Object
) -> Pool:
    """The pool of a device plugin."""
    amount = amounts.get(name, Amount(0, 0))
    resource = NodeResource(name=name, capacity=amount.capacity, allocatable=amount.allocatable, replicas=1)
    # AMD's plugin may hand cards to virtual machines under its usual name, and its labeller still sees them.
    is_amd = resources.vendor_of(name) == "amd"
    if resources.is_for_vms(name) or (is_amd and dialects.is_for_vms(labels, "amd")):
        resource.sharing = api.SHARING_VIRTUAL_MACHINES
        models = models if is_amd else [dialects.describe_passed_through(name.partition("/")[2])]
        return Pool(resource, Source.VM_PLUGIN, models, amount.capacity)
    source = Source.SHARING_PLUGIN if name in resources.SHARES else Source.DEVICE_PLUGIN
    models, cards = _models(name, amounts, models, labels), hami.cards(annotations, name)
    if cards and _is_current(cards, amount.capacity, models[0]):
        resource.replicas = max(card.shares for card in cards)
        resource.sharing = _sharing(name, cards[0].model, is_shared=resource.replicas > 1)
        count = max(len(cards), amount.capacity // resource.replicas)
        return Pool(resource, source, models, count, [_labelled(card, models) for card in cards])
    if source is Source.SHARING_PLUGIN or cards == []:
        # The labeller knows nothing of these shares.
        models = [replace(models[0], replicas=None, strategy="time-slicing")]
    return _counted(Pool(resource, source, models, 0), is_whole=f"{name}.shared" in amounts)


def of_driver(driver: str, devices: list[Device], models: list[Description]) -> Iterator[Pool]:
    """The pools of a DRA driver: one for whole cards, one for each profile, and one for virtual machines."""
    is_nvidia = slices.VENDORS[driver] == "nvidia"
    by_kind = defaultdict(list)
    for device in devices:
        profile = device.model.profile
        if device.is_for_vms:
            kind = f"{driver}/vfio", api.SHARING_VIRTUAL_MACHINES
        elif profile and is_nvidia:
            kind = f"{driver}/mig-{profile}", api.SHARING_MIG_MIXED
        elif profile:
            kind = f"{driver}/{profile.lower()}", api.SHARING_PARTITIONS
        else:
            kind = driver, api.SHARING_VGPU if device.model.virtual else api.SHARING_NONE
        by_kind[kind].append(_labelled(device, models))
    for (name, sharing), named in sorted(by_kind.items()):
        usable = sum(device.is_usable for device in named)
        resource = NodeResource(
            name=name, capacity=len(named), allocatable=usable, replicas=1, sharing=sharing
        )
        yield Pool(resource, Source.DRA, [named[0].model], len(named), named)


def numbered(prefix: str, models: list[Description], count: int) -> list[Device]:
    """GPU Feature Discovery labels one model a node, so devices beyond its count are of another."""
    descriptions = itertools.chain(
        *(itertools.repeat(model, model.count or MAX_ACCELERATORS) for model in models),
        itertools.repeat(Description()),
    )
    return [
        Device(f"{prefix}#{number}", next(descriptions)) for number in range(min(count, MAX_ACCELERATORS))
    ]


def _models(
    name: str, amounts: Mapping[str, Amount], models: list[Description], labels: Labels
) -> list[Description]:
    profile, model = resources.profile_of(name), models[0]
    if profile and resources.vendor_of(name) == "nvidia":
        card = replace(model, profile=None, replicas=None, strategy=None)
        return [dialects.describe_slices(labels, profile).filled_from(card)]
    if profile:
        # Where cards are split in several ways, nothing tells which size goes with which.
        model = Description(profile=None if profile == "spx" else profile.upper(), replicas=1)
        if len(amounts) == len(models) == 1:
            return [replace(models[0], profile=model.profile)]
        if len({description.name for description in models}) == 1:
            return [replace(model, product=models[0].product, name=models[0].name)]
        return [model]
    return [Description(name=model.name, profile="NeuronCore")] if name == resources.NEURON_CORES else models


def _is_current(cards: list[Device], capacity: int, model: Description) -> bool:
    """A register stays on the node when HAMi is removed, and the capacity then no longer fits it."""
    if capacity == sum(card.shares for card in cards):
        return True
    is_explained = capacity <= len(cards) or capacity == (model.count or 0) * (model.replicas or 1)
    return not is_explained and capacity % cards[0].shares == 0


def _labelled(device: Device, models: list[Description]) -> Device:
    """Adds what the labels tell of a named device's model."""
    own = device.model
    alike = [
        model for model in models if own.name in (None, model.name) and model.profile in (None, own.profile)
    ]
    return replace(
        device,
        model=own.filled_from(alike[0]) if len(alike) == 1 else own,
        card=device.card and _labelled(device.card, models),
    )


def _counted(pool: Pool, *, is_whole: bool) -> Pool:
    """Sets how many devices a pool has. It `is_whole` if the shared cards have a resource of their own."""
    resource, model = pool.resource, pool.models[0]
    name, is_nvidia = resource.name, resources.vendor_of(resource.name) == "nvidia"
    labelled = (model.count or 0) * (model.replicas or 0)
    if is_nvidia and 0 < labelled < resource.capacity:
        pool.disputed_count = model.count or 0
        if resource.capacity % labelled == 0 and resource.capacity // labelled >= _FEWEST_UNLABELLED_SHARES:
            model = replace(model, replicas=None)
    in_shares = not is_whole and (name.endswith(".shared") or model.strategy in ("time-slicing", "mps"))
    resource.replicas = 1 if is_whole else _replicas(resource.capacity, model, in_shares=in_shares)
    resource.sharing = _sharing(name, model, is_shared=in_shares or resource.replicas > 1)
    pool.count = math.ceil(resource.capacity / resource.replicas)
    pool.is_counted = not in_shares or bool(model.replicas or model.count)
    return pool


def _replicas(capacity: int, model: Description, *, in_shares: bool) -> int:
    """A cloud's labels count the cards and say nothing of sharing, which then shows in the capacity."""
    if not model.replicas and (in_shares or (model.count and capacity % model.count == 0)):
        return math.ceil(capacity / (model.count or 1)) or 1
    return model.replicas or 1


def _sharing(name: str, model: Description, *, is_shared: bool) -> api.Sharing.ValueType:
    is_nvidia = resources.vendor_of(name) == "nvidia"
    if is_nvidia and resources.profile_of(name):
        return api.SHARING_MIG_MIXED
    if model.profile:
        return api.SHARING_MIG_SINGLE if is_nvidia else api.SHARING_PARTITIONS
    if is_shared:
        return api.SHARING_MPS if model.strategy == "mps" else api.SHARING_TIME_SLICING
    return api.SHARING_VGPU if model.virtual and is_nvidia else api.SHARING_NONE
