"""Health checks that read a driver's attributes in sysfs."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR, Problem
from gpufleet_accelerators.card_list import Card, CardList
from gpufleet_accelerators.machine import Machine


@dataclass(frozen=True)
class Check:
    """A health check on some of a card's sysfs attributes."""

    name: str
    # A pattern for the attributes' names.
    attributes: str
    # Takes the card's label and one attribute's text. Raises ValueError if that makes no sense.
    judge: Callable[[str, str], Problem | None]
    # Beneath the card's folder.
    folders: tuple[str, ...] = ("",)
    # Whether the card should have the attributes. If so, their absence is reported as a skipped check.
    is_required: Callable[[Card], bool] = lambda card: False


def run(card_list: CardList, *checks: Check) -> None:
    # Covers all of the vendor's devices, including those of another driver, which these checks ignore.
    skipped: dict[str, list[str]] = {
        accelerator.id: [] for accelerator in card_list.findings.accelerators if accelerator.allocatable
    }
    for check in checks:
        readings = _read_all(card_list, check)
        faults: list[tuple[Problem, Card]] = []
        unread: set[str] = set()
        for card, text in readings:
            try:
                if text is None:
                    unread.add(card.accelerator.id)
                elif problem := check.judge(card.label, text):
                    faults.append((problem, card))
            except ValueError:
                unread.add(card.accelerator.id)
        if readings:
            with card_list.findings.check(check.name, is_complete=not unread):
                for problem, card in faults:
                    card_list.report(problem, card)
        for identifier in sorted(unread):
            skipped.setdefault(identifier, []).append(check.name)
    card_list.findings.report_skipped(
        skipped,
        cause="The driver does not show its attributes for it, or they cannot be read now.",
        fix="Upgrade the driver and the firmware. In a container, mount the host's /sys.",
    )


def uncorrectable_errors(label: str, fix: str) -> Problem:
    return Problem(
        code="ecc_uncorrectable",
        severity=SEVERITY_ERROR,
        message=f"{label} has counted errors that it could not correct.",
        cause="Its memory or one of its engines is faulty, and results may be wrong.",
        fix=f"{fix} If the errors return, have the card replaced.",
    )


def _read_all(card_list: CardList, check: Check) -> list[tuple[Card, str | None]]:
    # A card's partitions share its folder, and each read may go to the firmware.
    folders = {card.folder for card in card_list.with_driver if card.folder}
    texts = {folder: list(_read(card_list.machine, check, folder)) for folder in folders}
    return [
        (card, text)
        for card in card_list.with_driver
        for text in texts.get(card.folder or "") or ([None] if check.is_required(card) else [])
    ]


def _read(machine: Machine, check: Check, folder: str) -> Iterator[str | None]:
    for beneath in check.folders:
        for name in machine.names(f"{folder}/{beneath}"):
            if re.fullmatch(check.attributes, name):
                yield machine.read(f"{folder}/{beneath}/{name}")
