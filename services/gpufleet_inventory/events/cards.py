"""Matches the accelerators of one report with those of the next. A reboot can change ids and render nodes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo


@dataclass(frozen=True, eq=False)
class Card:
    """An accelerator in a report, and whether it is lost."""

    device: Accelerator
    is_lost: bool

    @property
    def serial(self) -> str:
        """Splitting a card anew changes its partitions' hardware ids."""
        return "" if self.device.HasField("partition") else self.device.hardware_id


# The surest first. A card with no driver tells no hardware id, and keeps its address.
_LIKENESSES: tuple[Callable[[Card], Hashable], ...] = (
    lambda card: card.serial and (card.serial, card.device.pci_address),
    lambda card: card.serial,
    lambda card: card.device.pci_address,
    lambda card: not card.device.pci_address and (card.device.vendor, key(card.device)),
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
    for likeness in _LIKENESSES:
        alike = defaultdict(list)
        for card in old:
            alike[likeness(card) or card].append(card)
        for card in list(new):
            candidates = alike[likeness(card) or card]
            if twin := next((each for each in candidates if not _differ(each, card)), None):
                candidates.remove(twin)
                old.remove(twin)
                new.remove(card)
                yield twin, card
    yield from ((card, None) for card in old)
    yield from ((None, card) for card in new)


def _differ(one: Card, other: Card) -> bool:
    return bool(one.serial and other.serial) and one.serial != other.serial


def _cards(info: InstanceInfo) -> list[Card]:
    """Splitting a card neither adds nor loses hardware, so one partition stands for all: a lost one first."""
    lost = {problem.accelerator_id for problem in info.problems if problem.code == "gpu_lost"}
    cards: dict[Hashable, Card] = {}
    for device in info.accelerators:
        place = (device.pci_address,) if device.HasField("partition") else device.id
        if not device.parent_id and (place not in cards or device.id in lost):
            cards[place] = Card(device, device.id in lost)
    return list(cards.values())
