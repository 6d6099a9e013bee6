"""Matches the accelerators of one report with those of the next. A reboot can change ids and render nodes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet_offers.identity import Identity


@dataclass(frozen=True, eq=False)
class Card:
    """An accelerator in a report, and whether it is lost."""

    device: Accelerator
    is_lost: bool

    @functools.cached_property
    def identity(self) -> Identity:
        """Of the whole card. Splitting it anew changes its partitions' hardware ids."""
        device = self.device
        hardware_id = "" if device.HasField("partition") else device.hardware_id
        return Identity(hardware_id, device.pci_address, None, f"{device.vendor} {key(device)}")


# Where to look for a card's twin, the likeliest place first.
_LOOKUPS: tuple[Callable[[Identity], Hashable], ...] = (
    lambda identity: identity.hardware_id and (identity.hardware_id, identity.pci_address),
    lambda identity: identity.hardware_id,
    lambda identity: identity.pci_address,
    lambda identity: identity.id,
)


def key(device: Accelerator) -> str:
    """Partitions may share their card's serial, so they go by address."""
    if device.HasField("partition") and device.pci_address:
        return f"{device.pci_address}#{device.partition}"
    if lasting := device.hardware_id or device.pci_address:
        return lasting
    return device.vendor if device.id.startswith("/") else device.id


def paired(before: InstanceInfo, after: InstanceInfo) -> Iterator[tuple[Card | None, Card | None]]:
    """Each card as it was and as it is. None where it is not listed."""
    old, new = _cards(before), _cards(after)
    for lookup in _LOOKUPS:
        alike = defaultdict(list)
        for card in old:
            alike[lookup(card.identity) or card].append(card)
        for card in list(new):
            candidates = alike[lookup(card.identity) or card]
            if twin := next((one for one in candidates if one.identity.is_same(card.identity)), None):
                candidates.remove(twin)
                old.remove(twin)
                new.remove(card)
                yield twin, card
    yield from ((card, None) for card in old)
    yield from ((None, card) for card in new)


def _cards(info: InstanceInfo) -> list[Card]:
    """Splitting a card neither adds nor loses hardware, so one partition stands for all: a lost one first."""
    lost = {problem.accelerator_id for problem in info.problems if problem.code == "gpu_lost"}
    cards: dict[Hashable, Card] = {}
    for device in info.accelerators:
        place = (device.pci_address,) if device.HasField("partition") else device.id
        if not device.parent_id and (place not in cards or device.id in lost):
            cards[place] = Card(device, device.id in lost)
    return list(cards.values())
