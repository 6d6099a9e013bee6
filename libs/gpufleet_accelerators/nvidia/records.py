"""Converts a GPU's facts to the `Accelerator` messages that the shim serves."""

import re

from gpufleet.common.v1 import accelerator_pb2
from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet_accelerators import host, pci
from gpufleet_accelerators.findings import Connection
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.names import short_name
from gpufleet_accelerators.nvidia import fields
from gpufleet_accelerators.nvidia.gpu import Gpu, Slice
from gpufleet_accelerators.sizes import nominal_gb

_UNIFIED_PRODUCT = re.compile(r"\b(GB10|Orin|Thor|nvgpu)\b")
# A vGPU's name ends in its size in GB and a letter for its use: `A10-4Q`, `H100L-1-12CME`.
_VGPU_PROFILE = re.compile(r"-([0-9]{1,3})[ABCQ](ME|[0-9])?$")
_DISPLAY_GB = 4
_COMPUTE_GB = 16
_PCIE_LINKS = {
    "PIX": accelerator_pb2.LINK_TYPE_PCIE_SWITCH,
    "PXB": accelerator_pb2.LINK_TYPE_PCIE_SWITCHES,
    "PHB": accelerator_pb2.LINK_TYPE_HOST_BRIDGE,
    "NODE": accelerator_pb2.LINK_TYPE_NUMA_NODE,
    "SYS": accelerator_pb2.LINK_TYPE_CROSS_SOCKET,
    "SOC": accelerator_pb2.LINK_TYPE_CROSS_SOCKET,
}


def of_gpu(machine: Machine, gpu: Gpu, identifier: str, *, wsl: bool) -> Accelerator:
    product = gpu.text(fields.PRODUCT)
    name = short_name(product or "")
    unified = has_unified_memory(machine, gpu)
    memory_mib = gpu.number(fields.MEMORY) or (host.memory_mib(machine) if unified else None)
    profile = _VGPU_PROFILE.search(product or "")
    minor = gpu.number(fields.MINOR)
    # If sysfs has the card, its NUMA node is taken from the kernel instead.
    on_bus = gpu.address and machine.exists(pci.folder_of(machine, gpu.address))
    return Accelerator(
        id=identifier,
        vendor="nvidia",
        name=name,
        product=product,
        memory_mib=memory_mib,
        nominal_memory_gb=(int(profile[1]) or None) if profile else nominal_gb(memory_mib, name),
        index=gpu.number(fields.INDEX),
        pci_address=gpu.address,
        allocatable=not gpu.slices and not gpu.is_set(fields.MIG_MODE),
        hardware_id=gpu.uuid if identifier == gpu.uuid else None,
        pci_id=pci_id(gpu),
        numa_node=None if on_bus else gpu.number(fields.NUMA_NODE),
        integrated=unified,
        unified_memory=unified,
        virtual=is_vgpu(gpu),
        compute_capability=gpu.version(fields.COMPUTE_CAPABILITY),
        device_nodes=[] if minor is None or wsl else [f"/dev/nvidia{minor}"],
        whole_host_only=wsl,
    )


def of_slice(part: Slice, parent: Accelerator) -> Accelerator:
    record = Accelerator(
        id=part.uuid,
        vendor=parent.vendor,
        hardware_id=part.uuid,
        parent_id=parent.id,
        profile=part.profile,
        memory_mib=part.memory_mib or None,
        allocatable=True,
    )
    # The profile names the size as sold, which is up to an eighth more than the slice reports.
    sold = re.search(r"\.([0-9]{1,4})gb", part.profile or "")
    if size := int(sold[1]) if sold else nominal_gb(part.memory_mib):
        record.nominal_memory_gb = size
    for name in ("name", "product", "pci_address", "pci_id", "numa_node", "compute_capability"):
        if parent.HasField(name):
            setattr(record, name, getattr(parent, name))
    record.virtual = parent.virtual
    return record


def mark_displays(cards: list[Accelerator]) -> None:
    """Marks the cards that only drive a display: by name, or by having far less memory than the others."""
    largest = max((card.nominal_memory_gb for card in cards), default=0)
    for card in cards:
        is_tiny = 0 < card.nominal_memory_gb <= _DISPLAY_GB and largest >= _COMPUTE_GB and not card.virtual
        card.display_only = is_tiny or "Display" in card.product


def is_vgpu(gpu: Gpu) -> bool:
    return (
        bool(_VGPU_PROFILE.search(gpu.text(fields.PRODUCT) or ""))
        or gpu.text(fields.VIRTUALIZATION) == "VGPU"
    )


def has_unified_memory(machine: Machine, gpu: Gpu) -> bool:
    if _UNIFIED_PRODUCT.search(gpu.text(fields.PRODUCT) or ""):
        return True
    # A part that is newer than this list shows itself by having no memory of its own.
    has_none = gpu.lacks(fields.MEMORY) and not gpu.is_set(fields.MIG_MODE)
    return has_none and machine.architecture() == "aarch64"


def pci_id(gpu: Gpu) -> str | None:
    match = re.fullmatch(r"(?:0x)?([0-9a-f]{4})10de", gpu.raw.get(fields.DEVICE_ID, "").lower())
    return f"10de:{match[1]}" if match else None


def connection(link: str) -> Connection | None:
    """From a cell of `nvidia-smi topo -m`."""
    if nvlinks := re.fullmatch(r"NV([0-9]{1,3})", link):
        return accelerator_pb2.LINK_TYPE_NVLINK, int(nvlinks[1])
    return (_PCIE_LINKS[link], None) if link in _PCIE_LINKS else None
