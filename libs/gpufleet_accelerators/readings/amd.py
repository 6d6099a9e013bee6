"""AMD's readings, from sysfs. They are for whole cards only."""

from collections import Counter
from collections.abc import Sequence

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.readings_pb2 import AcceleratorReading
from gpufleet_accelerators import pci, values
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.readings import hwmon, plausible


def read(machine: Machine, accelerators: Sequence[Accelerator]) -> list[AcceleratorReading]:
    """A split card's temperature and power stand under its first partition, so that sums stay right."""
    parts = Counter(accelerator.pci_address for accelerator in accelerators)
    readings = []
    for card in (
        accelerator for accelerator in accelerators if accelerator.pci_address and not accelerator.partition
    ):
        readings.append(hwmon.of_card(machine, card))
        if parts[card.pci_address] == 1:
            readings[-1].MergeFrom(_load(machine, card))
    return readings


def _load(machine: Machine, card: Accelerator) -> AcceleratorReading:
    folder = pci.folder_of(machine, card.pci_address)

    def mebibytes(name: str) -> int | None:
        size = values.number(machine.read(f"{folder}/mem_info_{name}"), bits=64)
        return None if size is None else size >> 20

    # An integrated GPU may compute in the host's memory, and not in its own small carve-out.
    pool = "gtt" if card.integrated and mebibytes("gtt_total") == card.memory_mib else "vram"
    return plausible.reading(
        card.id, machine.read_int(f"{folder}/gpu_busy_percent"), mebibytes(f"{pool}_used")
    )
