"""Keys, which are accelerators' identities as the shim stores them, and what each key stands for now."""

import functools
import json
from collections.abc import Iterable

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet_offers.identity import Identity


def key_of(accelerator: Accelerator) -> str:
    return json.dumps(Identity.of(accelerator))


def last_id(key: str) -> str:
    """What to call an accelerator that is not there now. Its render node may be another's."""
    identity = _identity(key)
    return identity.hardware_id or identity.pci_address or identity.id


def find(key: str, accelerators: Iterable[Accelerator]) -> Accelerator | None:
    wanted = _identity(key)
    for accelerator in accelerators:
        seen = Identity.of(accelerator)
        # The address of a slice is its card's.
        if wanted.is_same(seen._replace(pci_address="") if accelerator.parent_id else seen):
            return accelerator
    return None


def covered(key: str, accelerators: list[Accelerator]) -> list[Accelerator]:
    """What a hold keeps from others. If its card was split anew meanwhile, that is all of the card."""
    if found := find(key, accelerators):
        return [found, *(accelerator for accelerator in accelerators if accelerator.parent_id == found.id)]
    address = _identity(key).pci_address
    return [accelerator for accelerator in accelerators if address and accelerator.pci_address == address]


def covering(keys: Iterable[str], accelerator: Accelerator, present: list[Accelerator]) -> list[str]:
    """An empty key is no accelerator's."""
    return [key for key in keys if key and accelerator in covered(key, present)]


@functools.lru_cache(maxsize=1024)
def _identity(key: str) -> Identity:
    return Identity(*json.loads(key))
