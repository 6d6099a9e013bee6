"""Reads NVIDIA's cards and driver from sysfs and procfs, without any tool."""

from dataclasses import dataclass

from gpufleet.common.v1.accelerator_pb2 import GpuDriver
from gpufleet_accelerators import pci
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.nvidia import fields
from gpufleet_accelerators.nvidia.gpu import Gpu, version

_VENDOR = 0x10DE
_PROC_GPUS = "proc/driver/nvidia/gpus"
_PROC_FIELDS = {"Model": fields.PRODUCT, "GPU UUID": fields.UUID, "Device Minor": fields.MINOR}


@dataclass
class Card:
    """An NVIDIA card that the kernel knows."""

    gpu: Gpu
    # The kernel driver that it is bound to.
    driver: str | None = "nvidia"
    excluded: bool = False

    @property
    def has_nvidia_driver(self) -> bool:
        return self.driver == "nvidia"

    @property
    def is_passed_through(self) -> bool:
        return pci.is_for_guests(self.driver or "")


@dataclass
class Kernel:
    """Everything that the kernel reports about NVIDIA's hardware."""

    cards: list[Card]
    driver: GpuDriver | None
    has_nvswitch: bool


def read(machine: Machine) -> Kernel:
    devices = pci.scan(machine, _VENDOR)
    cards = {device.address: _on_bus(device) for device in devices if _is_gpu(machine, device)}
    for name in machine.names(_PROC_GPUS):
        information = machine.read_fields(f"{_PROC_GPUS}/{name}/information", ":")
        if address := pci.normal_address(information.get("Bus Location", name)):
            card = cards.setdefault(address, Card(Gpu({fields.ADDRESS: address})))
            card.gpu.raw |= {
                field: information[key] for key, field in _PROC_FIELDS.items() if key in information
            }
            card.driver = card.driver or "nvidia"
            card.excluded = information.get("GPU Excluded") == "Yes"
    return Kernel(
        cards=list(cards.values()),
        driver=_driver(machine),
        has_nvswitch=any("nvswitch" in (device.driver or "") for device in devices),
    )


def _is_gpu(machine: Machine, device: pci.PciDevice) -> bool:
    if device.class_code:
        computes = device.base_class in (pci.DISPLAY_CLASS, pci.ACCELERATOR_CLASS)
    else:
        computes = device.driver in ("nvidia", "nouveau")
    # A vGPU host has dozens of virtual functions for each card, and they are its guests' to use.
    return computes and not machine.link_name(f"{device.path}/physfn")


def _on_bus(device: pci.PciDevice) -> Card:
    words = {fields.ADDRESS: device.address, fields.DEVICE_ID: f"0x{device.device:04X}{_VENDOR:04X}"}
    return Card(Gpu(words), device.driver)


def _driver(machine: Machine) -> GpuDriver | None:
    banner = (machine.read("proc/driver/nvidia/version") or "").partition("\n")[0][:500]
    in_banner = next(filter(version, banner.split()), None)
    number = version(machine.read("sys/module/nvidia/version")) or in_banner
    if not number:
        return None
    driver = GpuDriver(vendor="nvidia", version=number, module="nvidia")
    if "Kernel Module" in banner:
        driver.open_module = "Open Kernel Module" in banner
    return driver
