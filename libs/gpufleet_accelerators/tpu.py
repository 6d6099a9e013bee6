"""Detects Google TPUs, from the PCI bus. An accelerator is one chip."""

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet_accelerators import pci, values
from gpufleet_accelerators.card_list import CardList, Driver
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.pci import PciDevice
from gpufleet_accelerators.use import open_nodes

_VENDOR = 0x1AE0
_UNASSIGNED_CLASS = 0xFF
_V2_OR_V3 = 0x0027
# The generation, and a chip's memory in GiB.
_BY_DEVICE = {
    0x005E: ("v4", 32),
    0x0062: ("v5p", 95),
    0x0063: ("v5e", 16),
    0x006F: ("v6e", 32),
    0x0076: ("v7x", 192),
}
_BY_SUBSYSTEM = {0x004E: ("v2", 16), 0x004F: ("v3", 32)}
SIZES_GB = dict([*_BY_DEVICE.values(), *_BY_SUBSYSTEM.values()])


def probe(machine: Machine, findings: Findings) -> None:
    devices = list(filter(_is_tpu, pci.scan(machine, _VENDOR)))
    # Newer TPUs are driven from user space through vfio-pci, and older ones by drivers of several names.
    bound = [device.driver for device in devices if device.driver] or ["vfio-pci"]
    driver = Driver(
        {name: name for name in bound},
        install="Run `sudo modprobe vfio-pci`, or create the VM from this TPU's runtime image.",
        access_fix="Run `sudo chmod a+rw /dev/accel* /dev/vfio/*`.",
    )
    card_list = CardList(machine, findings, driver)
    chips: dict[str, Accelerator] = {}
    for device in devices:
        name, size_gib = _generation(machine, device)
        # A v7x chip is two functions of one PCI device.
        place = device.address.rpartition(".")[0] if name == "v7x" else device.address
        if place in chips:
            chips[place].device_nodes.extend(_device_nodes(machine, device))
            continue
        chips[place] = Accelerator(
            name=name,
            product=f"TPU {name}" if name else None,
            memory_mib=size_gib and size_gib << 10,
            nominal_memory_gb=size_gib,
            index=len(chips),
            device_nodes=_device_nodes(machine, device),
            whole_host_only=True,
        )
        card_list.add(chips[place], device)
    card_list.finalize()
    open_nodes.watch(findings, {chip.id: chip.device_nodes for chip in findings.accelerators})


def _is_tpu(device: PciDevice) -> bool:
    """Google's disks and network cards have the same vendor, and classes of their own."""
    is_known = device.device == _V2_OR_V3 or device.device in _BY_DEVICE
    return is_known or device.base_class in (pci.ACCELERATOR_CLASS, _UNASSIGNED_CLASS)


def _generation(machine: Machine, device: PciDevice) -> tuple[str | None, int | None]:
    if device.device == _V2_OR_V3:
        return _BY_SUBSYSTEM.get(machine.read_int(f"{device.path}/subsystem_device", 16) or 0, (None, None))
    return _BY_DEVICE.get(device.device, (None, None))


def _device_nodes(machine: Machine, device: PciDevice) -> list[str]:
    if device.driver == "vfio-pci":
        group = values.number(machine.link_name(f"{device.path}/iommu_group"))
        return [] if group is None else [f"/dev/vfio/{group}"]
    return [
        f"/dev/{name}" for name in values.numbered(machine.names(f"{device.path}/accel"), "accel").values()
    ]
