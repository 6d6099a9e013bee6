"""Describes the compute partitions of a split AMD card.

KFD and amd-smi write a partition's number where the PCI function belongs.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from gpufleet.common.v1.accelerator_pb2 import Accelerator


def place(address: str, on_bus: Collection[str], listed: Collection[str]) -> tuple[str, int]:
    """The card's address and the partition's number. Virtual functions are on the bus themselves."""
    slot, _, function = address.rpartition(".")
    card = f"{slot}.0"
    if address not in on_bus and (card in on_bus or card in listed):
        return card, int(function, 16)
    return address, 0


def complete(accelerators: Iterable[Accelerator]) -> None:
    """Copies a split card's facts from its first partition to the rest, and gives each a hardware id."""
    placed = [gpu for gpu in accelerators if gpu.pci_address]
    counts = Counter(gpu.pci_address for gpu in placed)
    firsts = {
        gpu.pci_address: Accelerator(
            name=gpu.name or None,
            product=gpu.product or None,
            pci_id=gpu.pci_id or None,
            board_id=gpu.hardware_id or None,
            profile=gpu.profile or None,
            virtual=gpu.virtual,
        )
        for gpu in placed
        if not gpu.partition
    }
    for gpu in placed:
        if counts[gpu.pci_address] > 1 or gpu.partition or gpu.profile:
            gpu.MergeFrom(firsts.get(gpu.pci_address, Accelerator()))
            gpu.partition = gpu.partition or 0
            if serial := gpu.hardware_id or gpu.board_id:
                gpu.hardware_id = f"{serial}-{gpu.partition}"
        else:
            gpu.ClearField("partition")
