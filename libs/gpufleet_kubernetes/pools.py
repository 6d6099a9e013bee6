"""Finds the devices behind a vendor's resources, which may count cards, shares of them or slices."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.inventory.v1 import kubernetes_pb2 as api
from gpufleet.inventory.v1.kubernetes_pb2 import NodeResource
from gpufleet_accelerators import sizes
from gpufleet_accelerators.limits import MAX_ACCELERATORS
from gpufleet_kubernetes import catalogue, dialects, resources
from gpufleet_kubernetes.dialects import Description, Labels


@dataclass(frozen=True)
class Amount:
    capacity: int
    allocatable: int


@dataclass
class Pool:
    """One resource and its devices."""

    resource: NodeResource
    models: list[Description]
    count: int
    # False if it is shared and nothing tells among how many cards. It has at least one.
    is_counted: bool


@dataclass
class Hardware:
    """One vendor's part of a node."""

    accelerators: list[Accelerator]
    resources: list[NodeResource]
    # More than there are accelerators, if the list was cut short.
    count: int
    is_counted: bool


def find(vendor: str, amounts: Mapping[str, Amount], labels: Labels, *, is_main: bool) -> Hardware | None:
    """`amounts` has the vendor's resources with any capacity. None if nothing speaks of the vendor."""
    models = dialects.describe(labels, vendor, is_main=is_main)
    is_labelled = any(each.product or each.name or each.count for each in models)
    if not (
        amounts or is_labelled or (vendor == "nvidia" and labels.get("nvidia.com/gpu.present") == "true")
    ):
        return None
    # Neuron's resources are names for the same chips.
    names = sorted(amounts, key=lambda name: (name == resources.NEURON_CORES, name))
    pools = [_pool(name, amounts, models, labels) for name in (names[:1] if vendor == "aws" else names)]
    pools = pools or [_pool(resources.USUAL[vendor], {}, models, labels)]
    sliced = [pool for pool in pools if pool.resource.sharing == api.SHARING_MIG_MIXED]
    whole = [pool for pool in pools if pool not in sliced]
    unclaimed = max(0, sum(each.count or 0 for each in models) - sum(pool.count for pool in whole))
    if not sliced:
        pools[0].count += unclaimed
    return _hardware(vendor, pools, models, split_cards=unclaimed if sliced else 0)


def _pool(name: str, amounts: Mapping[str, Amount], models: list[Description], labels: Labels) -> Pool:
    amount, profile, model = amounts.get(name, Amount(0, 0)), resources.profile_of(name), models[0]
    is_slices = bool(profile) and resources.vendor_of(name) == "nvidia"
    if profile and is_slices:
        card = replace(model, profile=None, replicas=None, strategy=None)
        models = [dialects.describe_slices(labels, profile).filled_from(card)]
    elif profile:
        # Where cards are split in several ways, nothing tells which size goes with which.
        model = Description(profile=None if profile == "spx" else profile.upper(), replicas=1)
        if len(amounts) == len(models) == 1:
            model = replace(models[0], profile=model.profile)
        elif len({each.name for each in models}) == 1:
            model = replace(model, product=models[0].product, name=models[0].name)
        models = [model]
    elif name == resources.NEURON_CORES:
        models = [Description(name=model.name, profile="NeuronCore")]
    model = models[0]
    # Where only some cards are shared, those have the resource with the longer name.
    is_whole = f"{name}.shared" in amounts
    in_shares = not is_whole and (name.endswith(".shared") or model.strategy in ("time-slicing", "mps"))
    replicas = 1 if is_whole else _replicas(amount.capacity, model, in_shares=in_shares)
    sharing = _sharing(name, model, is_shared=in_shares or replicas > 1)
    resource = NodeResource(
        name=name,
        capacity=amount.capacity,
        allocatable=amount.allocatable,
        replicas=replicas,
        sharing=api.SHARING_MIG_MIXED if is_slices else sharing,
    )
    is_counted = not in_shares or bool(model.replicas or model.count)
    return Pool(resource, models, math.ceil(amount.capacity / replicas), is_counted)


def _replicas(capacity: int, model: Description, *, in_shares: bool) -> int:
    """A cloud's labels count the cards and say nothing of sharing, which then shows in the capacity."""
    if not model.replicas and (in_shares or (model.count and capacity % model.count == 0)):
        return math.ceil(capacity / (model.count or 1)) or 1
    return model.replicas or 1


def _sharing(name: str, model: Description, *, is_shared: bool) -> api.Sharing.ValueType:
    is_nvidia = resources.vendor_of(name) == "nvidia"
    if model.profile:
        return api.SHARING_MIG_SINGLE if is_nvidia else api.SHARING_PARTITIONS
    if is_shared:
        return api.SHARING_MPS if model.strategy == "mps" else api.SHARING_TIME_SLICING
    return api.SHARING_VGPU if model.virtual and is_nvidia else api.SHARING_NONE


def _hardware(vendor: str, pools: list[Pool], models: list[Description], split_cards: int) -> Hardware:
    accelerators: list[Accelerator] = []

    def add(prefix: str, described: list[Description], count: int) -> list[Accelerator]:
        first = len(accelerators)
        for number, model in zip(range(min(count, MAX_ACCELERATORS - first)), _each(described), strict=False):
            accelerators.append(_accelerator(f"{prefix}#{number}", vendor, model))
        return accelerators[first:]

    cards = add("nvidia.com/mig", models, split_cards)
    for pool in pools:
        resource = pool.resource
        for number, each in enumerate(add(resource.name, pool.models, pool.count)):
            each.allocatable = number * resource.replicas < resource.allocatable
            # With several split cards, the node does not tell which has which slices.
            if split_cards == 1 and resource.sharing == api.SHARING_MIG_MIXED:
                each.parent_id = cards[0].id
            resource.accelerator_ids.append(each.id)
    count = split_cards + sum(pool.count for pool in pools)
    is_counted = all(pool.is_counted for pool in pools)
    return Hardware(accelerators, [pool.resource for pool in pools], count, is_counted)


def _each(models: list[Description]) -> Iterator[Description]:
    """GPU Feature Discovery labels one model a node, so devices beyond its count are of another."""
    for model in models:
        yield from itertools.repeat(model, model.count or MAX_ACCELERATORS)
    yield from itertools.repeat(Description())


def _accelerator(accelerator_id: str, vendor: str, model: Description) -> Accelerator:
    return Accelerator(
        id=accelerator_id,
        vendor=vendor,
        name=model.name,
        product=model.product,
        memory_mib=model.memory_mib,
        nominal_memory_gb=_nominal_gb(vendor, model),
        profile=model.profile,
        pci_id=model.pci_id,
        compute_capability=model.compute_capability,
        virtual=bool(model.virtual),
        whole_host_only=vendor == "google",
    )


def _nominal_gb(vendor: str, model: Description) -> int | None:
    if model.profile:
        return catalogue.gb_in_name(model.profile) or sizes.nominal_gb(model.memory_mib)
    product = model.product or ""
    return (
        catalogue.vgpu_gb(product)
        or (model.memory_mib and sizes.nominal_gb(model.memory_mib, model.name))
        or catalogue.gb_in_name(product)
        or catalogue.model_gb(vendor, model.name)
        or model.implied_gb
    )
