"""Gives accelerators names that outlast a reboot, which can renumber render nodes and indexes."""

import json
from collections.abc import Iterable

from gpufleet.common.v1.accelerator_pb2 import Accelerator


def key_of(accelerator: Accelerator) -> str:
    partition = accelerator.partition if accelerator.HasField("partition") else None
    return json.dumps([accelerator.hardware_id, accelerator.pci_address, partition, accelerator.id])


def last_id(key: str) -> str:
    """What to call an accelerator that is not there now. Its render node may be another's."""
    hardware_id, address, _, own_id = json.loads(key)
    return str(hardware_id or address or own_id)


def find(key: str, accelerators: Iterable[Accelerator]) -> Accelerator | None:
    hardware_id, address, partition, own_id = json.loads(key)
    for each in accelerators:
        if hardware_id and each.hardware_id:
            if hardware_id == each.hardware_id:
                return each
        elif address and each.pci_address:
            same_partition = partition == (each.partition if each.HasField("partition") else None)
            if address == each.pci_address and same_partition and not each.parent_id:
                return each
        elif own_id == each.id:
            return each
    return None


def covered(key: str, accelerators: list[Accelerator]) -> list[Accelerator]:
    """What a hold keeps from others. If its card was split anew meanwhile, that is all of the card."""
    if found := find(key, accelerators):
        return [found, *(each for each in accelerators if each.parent_id == found.id)]
    address = json.loads(key)[1]
    return [each for each in accelerators if address and each.pci_address == address]


def covering(keys: Iterable[str], accelerator: Accelerator, present: list[Accelerator]) -> list[str]:
    """An empty key is no accelerator's."""
    return [key for key in keys if key and accelerator in covered(key, present)]
