"""Reads `amd-smi static`, in the shapes that it has had since ROCm 6.0."""

import re
from collections.abc import Collection

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet_accelerators import pci, values
from gpufleet_accelerators.amd import models, partitions
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.tools import MAX_ROWS, Listing, Tool
from gpufleet_accelerators.values import dig

_WITHOUT_DRIVER = ("static", "--json", "--asic", "--bus", "--vram")


def tool(machine: Machine, on_bus: Collection[str]) -> Tool:
    """`on_bus` has the GPUs' addresses, which tell a PCI function from a partition."""

    def parse_and_place(output: str) -> Listing | None:
        listing = parse(output, machine.read("proc/sys/kernel/osrelease"))
        placed = [gpu for gpu in listing.accelerators if gpu.pci_address] if listing else []
        listed = {gpu.pci_address for gpu in placed}
        for gpu in placed:
            gpu.pci_address, gpu.partition = partitions.place(gpu.pci_address, on_bus, listed)
        return listing

    return Tool(
        "amd-smi",
        [(*_WITHOUT_DRIVER, "--driver"), _WITHOUT_DRIVER],
        parse_and_place,
        unknown="only the kernel's facts are shown",
        install="Run `sudo apt install amd-smi-lib`, from AMD's ROCm repository.",
    )


def parse(output: str, kernel_release: str | None = None) -> Listing | None:
    """Addresses are left as the tool spells them, with a partition's number for a function."""
    listing = None
    for document in values.json_documents(output):
        entries = document.get("gpu_data", [document]) if isinstance(document, dict) else document
        gpus = [entry for entry in entries if _is_gpu(entry)][:MAX_ROWS] if isinstance(entries, list) else []
        if gpus:
            versions = (_driver_version(dig(gpu, "driver"), kernel_release) for gpu in gpus)
            return Listing([_accelerator(gpu) for gpu in gpus], next(filter(None, versions), None))
        if entries == []:
            listing = Listing([])
    return listing


def _is_gpu(entry: object) -> bool:
    return any(dig(entry, section) for section in ("asic", "bus", "vram"))


def _accelerator(entry: object) -> Accelerator:
    asic = dig(entry, "asic")
    device = values.number(dig(asic, "device_id"), 16, bits=16)
    target = re.fullmatch(r"gfx[0-9a-f]+", values.text(dig(asic, "target_graphics_version")) or "")
    return Accelerator(
        name=models.exact_name(device, values.number(dig(asic, "rev_id"), 16)),
        product=values.text(dig(asic, "market_name")),
        memory_mib=_memory_mib(dig(entry, "vram")),
        index=values.number(dig(entry, "gpu")),
        pci_address=pci.normal_address(values.text(dig(entry, "bus", "bdf")) or ""),
        pci_id=f"{models.VENDOR:04x}:{device:04x}" if device else None,
        hardware_id=values.serial(dig(asic, "asic_serial")),
        compute_capability=target[0] if target else None,
    )


def _memory_mib(vram: object) -> int | None:
    size = dig(vram, "size") or dig(vram, "vram_size") or dig(vram, "vram_size_mb")
    if isinstance(size, dict):
        return values.mebibytes(size.get("value"), size.get("unit"))
    return values.mebibytes(size)


def _driver_version(driver: object, kernel_release: str | None) -> str | None:
    """For the kernel's own driver, which has no version, the tool prints the kernel's."""
    version = values.text(dig(driver, "version") or dig(driver, "driver_version")) or ""
    is_kernel = version in (kernel_release, dig(driver, "os_kernel_version"))
    return version if re.fullmatch(r"[0-9]+\.[0-9][\w.+-]*", version) and not is_kernel else None
