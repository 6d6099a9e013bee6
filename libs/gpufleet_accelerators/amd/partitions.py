"""Compute partitions. KFD and amd-smi write a partition's number where the PCI function belongs."""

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
    """Gives a split card's partitions what only the first was told, and each a hardware id of its own."""
    placed = [each for each in accelerators if each.pci_address]
    counts = Counter(each.pci_address for each in placed)
    firsts = {
        each.pci_address: Accelerator(
            name=each.name or None,
            product=each.product or None,
            pci_id=each.pci_id or None,
            board_id=each.hardware_id or None,
            profile=each.profile or None,
            virtual=each.virtual,
        )
        for each in placed
        if not each.partition
    }
    for each in placed:
        if counts[each.pci_address] > 1 or each.partition or each.profile:
            each.MergeFrom(firsts.get(each.pci_address, Accelerator()))
            each.partition = each.partition or 0
            if serial := each.hardware_id or each.board_id:
                each.hardware_id = f"{serial}-{each.partition}"
        else:
            each.ClearField("partition")
