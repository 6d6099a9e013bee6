"""Health checks that read a driver's attributes in sysfs."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR, Problem
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.roster import Card, Roster


@dataclass(frozen=True)
class Check:
    name: str
    # A pattern for the attributes' names.
    attributes: str
    # Takes the card's label and one attribute's text. Raises ValueError if that makes no sense.
    judge: Callable[[str, str], Problem | None]
    # Beneath the card's folder.
    folders: tuple[str, ...] = ("",)
    # For any other card that lacks the attributes, the check does not apply.
    is_due: Callable[[Card], bool] = lambda card: False


def run(roster: Roster, *checks: Check) -> None:
    # Not only the roster's: the vendor may have devices of another driver, which these checks leave alone.
    skipped: dict[str, list[str]] = {each.id: [] for each in roster.findings.accelerators if each.allocatable}
    for check in checks:
        readings = _read_all(roster, check)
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
            with roster.findings.check(check.name, is_whole=not unread):
                for problem, card in faults:
                    roster.report(problem, card)
        for identifier in sorted(unread):
            skipped.setdefault(identifier, []).append(check.name)
    roster.findings.report_skipped(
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


def _read_all(roster: Roster, check: Check) -> list[tuple[Card, str | None]]:
    # A card's partitions share its folder, and each read may go to the firmware.
    folders = {card.folder for card in roster.driven if card.folder}
    texts = {folder: list(_read(roster.machine, check, folder)) for folder in folders}
    return [
        (card, text)
        for card in roster.driven
        for text in texts.get(card.folder or "") or ([None] if check.is_due(card) else [])
    ]


def _read(machine: Machine, check: Check, folder: str) -> Iterator[str | None]:
    for beneath in check.folders:
        for name in machine.names(f"{folder}/{beneath}"):
            if re.fullmatch(check.attributes, name):
                yield machine.read(f"{folder}/{beneath}/{name}")
