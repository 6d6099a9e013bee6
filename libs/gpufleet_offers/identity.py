"""Tells whether two sightings are of one accelerator. A reboot can change ids, indexes and render nodes."""

from typing import NamedTuple

from gpufleet.common.v1.accelerator_pb2 import Accelerator


class Identity(NamedTuple):
    """What is known of an accelerator, the surest first. The shim stores the fields in this order."""

    hardware_id: str
    pci_address: str
    partition: int | None
    id: str

    @staticmethod
    def of(accelerator: Accelerator) -> "Identity":
        partition = accelerator.partition if accelerator.HasField("partition") else None
        return Identity(accelerator.hardware_id, accelerator.pci_address, partition, accelerator.id)

    def is_same(self, other: "Identity") -> bool:
        """The surest fact that both have decides. A card with no driver tells no hardware id."""
        if self.hardware_id and other.hardware_id:
            return self.hardware_id == other.hardware_id
        if self.pci_address and other.pci_address:
            return (self.pci_address, self.partition) == (other.pci_address, other.partition)
        return self.id == other.id
