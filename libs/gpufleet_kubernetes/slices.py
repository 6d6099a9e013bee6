"""Reads the accelerators that a Dynamic Resource Allocation (DRA) driver publishes in a ResourceSlice."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

from gpufleet.common.v1.accelerator_pb2 import GpuDriver
from gpufleet_accelerators import values
from gpufleet_accelerators.amd import models as amd_models
from gpufleet_kubernetes import dialects, fields, quantities, scheduling
from gpufleet_kubernetes.devices import Device
from gpufleet_kubernetes.dialects import Description
from gpufleet_kubernetes.fields import Object

# The same vendors have drivers for what is no accelerator, such as `compute-domain.nvidia.com`.
VENDORS = {
    "gpu.nvidia.com": "nvidia",
    "gpu.amd.com": "amd",
    "gpu.intel.com": "intel",
    "gaudi.intel.com": "intel",
}
_MAX_PROFILE = 32

# By counter set and counter.
Counters = Mapping[tuple[str, str], Fraction]


@dataclass(frozen=True, slots=True)
class Entry:
    """A device in a slice. Those that draw on the same counters are ways to split one card."""

    name: str
    device: Device
    counters: Counters
    # Equal for the devices of one card.
    card: str


@dataclass(frozen=True, slots=True)
class Slice:
    """The parts of a ResourceSlice that describe a node's accelerators."""

    node: str
    driver: str
    pool: str
    generation: int
    entries: tuple[Entry, ...]
    counters: Counters
    gpu_driver: GpuDriver | None


def slice_of(item: Object) -> Slice | None:
    """None unless it is an accelerator driver's, and belongs to one node."""
    spec = fields.section(item, "spec")
    node, driver = fields.text(spec.get("nodeName")), fields.text(spec.get("driver"))
    if not node or driver not in VENDORS:
        return None
    pool = fields.texts(fields.section(spec, "pool"))
    pool_name = pool.get("name", "")
    prefix = driver if pool_name == node else f"{driver}/{pool_name[-100:]}"
    # v1beta1 has all but the name under `basic`.
    devices = [{**device, **fields.section(device, "basic")} for device in fields.entries(spec, "devices")]
    return Slice(
        node,
        driver,
        pool_name,
        values.number(pool.get("generation"), bits=63) or 0,
        tuple(filter(None, (_entry(device, prefix, VENDORS[driver]) for device in devices))),
        _counters(spec, "sharedCounters", "name"),
        _nvidia_driver(_by_name(devices[0], "attributes"))
        if devices and VENDORS[driver] == "nvidia"
        else None,
    )


def _entry(item: Object, prefix: str, vendor: str) -> Entry | None:
    name, attributes = fields.text(item.get("name")), _by_name(item, "attributes")
    kind = attributes.get("type", "gpu")
    if not name or (vendor == "nvidia" and kind not in ("gpu", "mig", "vfio")):
        return None
    memory_mib = quantities.count(_by_name(item, "capacity").get("memory", ""), 2**20)
    address = next(
        (attributes[key] for key in ("pciBusID", "pciAddress", "pciAddr") if key in attributes), ""
    )
    device = Device(
        f"{prefix}/{name[:63]}",
        replace(_model(attributes, vendor), memory_mib=memory_mib or None),
        is_healthy=attributes.get("health") != "Unhealthy" and attributes.get("healthy") != "false",
        taints=tuple(scheduling.hard_taints(item)),
        is_for_vms=kind == "vfio",
        pci_address=address.lower()[-12:] or None,
    )
    counters = _counters(item, "consumesCounters", "counterSet")
    card = next((counter_set for counter_set, _ in counters), attributes.get("parentUUID", address))
    if address and not device.model.profile:
        # A card is published once for containers and once for virtual machines.
        counters[address, ""] = Fraction(1)
    return Entry(name, device, counters, card)


def _model(attributes: Mapping[str, str], vendor: str) -> Description:
    product = attributes.get("productName") or attributes.get("model")
    if attributes.get("type") == "vfio" and vendor == "nvidia":
        return dialects.describe_passed_through(product or "")
    model = dialects.described(product, vendor)
    if vendor == "amd":
        mode = attributes.get("computePartition") or attributes.get("partitionProfile", "")
        mode = mode.partition("_")[0].upper()[:_MAX_PROFILE]
        name = amd_models.likely_name(values.number(attributes.get("deviceID"), 16, bits=16), product or "")
        return replace(model, name=name, profile=None if mode in ("", "SPX") else mode)
    # Spelt as the device plugin spells it: `1g.10gb.me`.
    profile = attributes.get("profile", "unknown").replace("+", ".")[:_MAX_PROFILE]
    return replace(
        model,
        profile=profile if attributes.get("type") == "mig" else None,
        compute_capability=_major_minor(attributes.get("cudaComputeCapability")),
    )


def _nvidia_driver(attributes: Mapping[str, str]) -> GpuDriver | None:
    """The attribute is a semantic version, in which 570.172.08 is 570.172.8 and 550.120 is 550.120.0."""
    match = re.fullmatch(r"([0-9]+\.[0-9]+)\.([0-9]+)", attributes.get("driverVersion", ""))
    if not match:
        return None
    version = match[1] if match[2] == "0" else f"{match[1]}.{match[2].zfill(2)}"
    return GpuDriver(
        vendor="nvidia", version=version, cuda_version=_major_minor(attributes.get("cudaDriverVersion"))
    )


def _major_minor(version: str | None) -> str | None:
    match = re.match(r"[0-9]+\.[0-9]+", version or "")
    return match[0] if match else None


def _counters(parent: Object, key: str, set_key: str) -> dict[tuple[str, str], Fraction]:
    return {
        (fields.text(entry.get(set_key)), name): quantities.parse(amount) or Fraction(0)
        for entry in fields.entries(parent, key)
        for name, amount in _by_name(entry, "counters").items()
    }


def _by_name(parent: Object, key: str) -> dict[str, str]:
    """The values of a map such as `{"DOMAIN/uuid": {"string": "GPU-1"}}`, by names without their domain."""
    found = {}
    for name, wrapped in fields.section(parent, key).items():
        own = fields.texts(fields.section(wrapped))
        if value := next((own[kind] for kind in ("value", "string", "version", "bool") if kind in own), None):
            found[fields.text(name).rpartition("/")[2]] = value
    return found
