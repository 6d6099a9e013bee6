"""Finds one vendor's accelerators on a node, counting each card once however many resources offer it."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.inventory.v1 import kubernetes_pb2 as api
from gpufleet_accelerators import sizes
from gpufleet_accelerators.limits import MAX_ACCELERATORS
from gpufleet_kubernetes import catalogue, dialects, pools, resources, slices
from gpufleet_kubernetes.devices import Device
from gpufleet_kubernetes.dialects import Description, Labels
from gpufleet_kubernetes.dra import Published
from gpufleet_kubernetes.fields import Object
from gpufleet_kubernetes.pools import Amount, Pool, Source


@dataclass
class Hardware:
    """One vendor's accelerators on a node, and the pools that advertise them."""

    accelerators: list[Accelerator]
    pools: list[Pool]
    # More than there are accelerators, if the list was cut short.
    count: int


def find(
    vendor: str,
    amounts: Mapping[str, Amount],
    labels: Labels,
    annotations: Object,
    published: Published,
    *,
    is_main: bool,
) -> Hardware | None:
    """`amounts` has the vendor's resources with any capacity. None if nothing speaks of the vendor."""
    models = dialects.describe(labels, vendor, is_main=is_main)
    # Neuron's resources are names for the same chips.
    names = sorted(amounts, key=lambda name: (name == resources.NEURON_CORES, name))
    found = [
        pools.of_resource(name, amounts, models, labels, annotations)
        for name in (names[:1] if vendor == "aws" else names)
    ]
    for driver, devices in published.devices.items():
        found += pools.of_driver(driver, devices, models) if slices.VENDORS[driver] == vendor else []
    is_labelled = any(model.product or model.name or model.count for model in models)
    if not (found or is_labelled or (vendor == "nvidia" and labels.get("nvidia.com/gpu.present") == "true")):
        return None
    is_for_vms = dialects.is_for_vms(labels, vendor)
    labelled = sum(model.count or 0 for model in models)
    found = _merged(_without_retired(found, is_for_vms=is_for_vms), labelled)
    usual = resources.USUAL[vendor]
    if not found:
        found = [pools.of_resource(usual, {}, models, labels, {})]
        if is_for_vms:
            found[0].resource.sharing = api.SHARING_VIRTUAL_MACHINES
    elif found[0].source < Source.DEVICE_PLUGIN and not any(pool.answers_to(usual) for pool in found):
        # Pods keep their cards when the device plugin that gave them is removed.
        found[0].aliases.append(usual)
    return _hardware(vendor, found, models, labelled)


def _without_retired(found: list[Pool], *, is_for_vms: bool) -> list[Pool]:
    """A plugin that another has replaced leaves its capacity behind for a while, with nothing allocatable."""
    serving = {pool.source for pool in found if pool.resource.allocatable or pool.source is Source.DRA}
    serving |= {Source.VM_PLUGIN} if is_for_vms else set()
    return sorted(
        (pool for pool in found if pool.source in serving or not serving), key=lambda pool: pool.source
    )


def _merged(found: list[Pool], labelled: int) -> list[Pool]:
    """Two plugins or drivers hand out the same cards, unless the labels count enough cards for both."""
    leading = [pool for pool in found if pool.source is found[0].source]
    others = [pool for pool in found if pool not in leading and any(map(pool.may_overlap, leading))]
    if sum(pool.count for pool in leading + others) <= labelled:
        return found
    for other in others:
        min(filter(other.may_overlap, leading), key=lambda pool: pool.profile != other.profile).absorb(other)
    return [pool for pool in found if pool not in others]


def _hardware(vendor: str, found: list[Pool], models: list[Description], labelled: int) -> Hardware:
    sliced = [pool for pool in found if pool.resource.sharing == api.SHARING_MIG_MIXED]
    cards = list(
        {device.card.id: device.card for pool in sliced for device in pool.named if device.card}.values()
    )
    unclaimed = max(0, labelled - len(cards) - sum(pool.count for pool in found if pool not in sliced))
    if sliced and not models[0].profile:
        cards += pools.numbered("nvidia.com/mig", models, unclaimed)
    elif not sliced and found[0].source is not Source.VM_PLUGIN:
        found[0].count += unclaimed
    accelerators = {card.id: _accelerator(vendor, card) for card in cards[:MAX_ACCELERATORS]}
    for pool in found:
        pool.list_devices(MAX_ACCELERATORS - len(accelerators))
        for device in pool.devices:
            accelerators[device.id] = accelerator = _accelerator(vendor, device)
            accelerator.allocatable = device.is_usable and not pool.is_for_vms
            # With several split cards, a device plugin does not tell which has which slices.
            if card := device.card or (cards[0] if len(cards) == 1 and pool in sliced else None):
                accelerator.parent_id = card.id
    return Hardware(list(accelerators.values()), found, len(cards) + sum(pool.count for pool in found))


def _accelerator(vendor: str, device: Device) -> Accelerator:
    model = device.model
    return Accelerator(
        id=device.id,
        vendor=vendor,
        name=model.name,
        product=model.product,
        memory_mib=model.memory_mib,
        nominal_memory_gb=_nominal_gb(vendor, model),
        profile=model.profile,
        pci_address=device.pci_address,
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
