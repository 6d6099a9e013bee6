"""The PCI bus, as sysfs shows it."""

import re
from dataclasses import dataclass

from gpufleet_accelerators.machine import Machine

_DEVICES = "sys/bus/pci/devices"
_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})(?:\.([0-9a-f]))?")


@dataclass(frozen=True)
class PciDevice:
    address: str
    # Its folder in sysfs with links followed, so it names the bridges above it.
    path: str
    vendor: int
    device: int
    # Class, subclass and interface: 0x030200 is a 3D controller.
    class_code: int | None
    driver: str | None

    @property
    def pci_id(self) -> str:
        return f"{self.vendor:04x}:{self.device:04x}"


def normal_address(text: str) -> str | None:
    """Any tool's spelling of an address, such as `00000000:3B:00.0` or `3b:00`, as sysfs spells it."""
    match = _ADDRESS.fullmatch(text.strip().lower())
    if not match:
        return None
    domain, bus, device, function = (int(part or "0", 16) for part in match.groups())
    return f"{domain:04x}:{bus:02x}:{device:02x}.{function:x}"


def scan(machine: Machine, vendor: int) -> list[PciDevice]:
    """One vendor's devices in order of address, whatever their class."""
    devices = (device_at(machine, f"{_DEVICES}/{name}") for name in sorted(machine.names(_DEVICES)))
    return [device for device in devices if device and device.vendor == vendor]


def device_at(machine: Machine, path: str) -> PciDevice | None:
    """The device that a sysfs folder describes. None if it is no PCI device, or has just vanished."""
    path = machine.resolve(path)
    event = machine.read_fields(f"{path}/uevent", "=")

    def number(in_event: str, file: str) -> int | None:
        if re.fullmatch(r"[0-9A-Fa-f]{1,6}", in_event):
            return int(in_event, 16)
        return machine.read_int(f"{path}/{file}", 16)

    vendor_text, _, device_text = event.get("PCI_ID", "").partition(":")
    vendor, device = number(vendor_text, "vendor"), number(device_text, "device")
    address = normal_address(event.get("PCI_SLOT_NAME") or path.rpartition("/")[2])
    if vendor is None or device is None or address is None:
        return None
    driver = event.get("DRIVER") or machine.link_name(f"{path}/driver")
    return PciDevice(address, path, vendor, device, number(event.get("PCI_CLASS", ""), "class"), driver)


def folder_of(machine: Machine, address: str) -> str:
    return machine.resolve(f"{_DEVICES}/{address}")
