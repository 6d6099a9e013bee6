"""Carries facts over from the previous snapshot: those that cannot be read now, and cards that are gone."""

import copy
import itertools
from collections.abc import Iterable

from gpufleet.common.v1.accelerator_pb2 import Accelerator, GpuDriver
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR, Problem
from gpufleet_accelerators.findings import Findings


def carry_over(findings: Findings, previous: InstanceInfo, *, same_boot: bool) -> list[str]:
    """Completes the findings, and returns the ids under which missing cards are now listed."""
    earlier = [
        copy.deepcopy(accelerator)
        for accelerator in previous.accelerators
        if accelerator.vendor == findings.vendor
    ]
    cards = [
        accelerator for accelerator in earlier if not accelerator.parent_id and not accelerator.unsupported
    ]
    missing = [
        card
        for card in cards
        if not any(_same_card(card, accelerator) for accelerator in findings.accelerators)
    ]
    absence_counts = findings.lists_all or not findings.is_incomplete
    lost_before, lost_now = _lost_ids(previous.problems), _lost_ids(findings.problems)
    for now in findings.accelerators:
        if not now.parent_id and (findings.is_incomplete or now.id in lost_now):
            _fill_in(findings, now, cards)
    gone = [card for card in missing if absence_counts or card.id in lost_before]
    if findings.is_incomplete:
        _keep(findings, [card for card in missing if card not in gone])
        _keep_slices(findings, earlier)
        _keep_links(findings, previous)
        _keep_driver(findings, previous)
        if same_boot:
            _keep_faults(findings, previous)
    return _list_as_gone(findings, gone)


def _lost_ids(problems: Iterable[Problem]) -> set[str]:
    return {problem.accelerator_id for problem in problems if problem.code == "gpu_lost"}


def _stale_ids(findings: Findings) -> set[str]:
    return {accelerator.id for accelerator in findings.accelerators if accelerator.stale}


def _same_card(one: Accelerator, other: Accelerator) -> bool:
    # Splitting a card anew changes its partitions' hardware ids, and not its address.
    split = one.HasField("partition") or other.HasField("partition")
    if one.hardware_id and other.hardware_id and not split:
        return one.hardware_id == other.hardware_id
    if one.pci_address and other.pci_address:
        return one.pci_address == other.pci_address
    return one.id == other.id or (one.integrated and other.integrated)


def _fill_in(findings: Findings, now: Accelerator, cards: list[Accelerator]) -> None:
    before = next((card for card in cards if _same_card(card, now) and card.partition == now.partition), None)
    if before is None:
        return
    if not now.hardware_id and not now.render_node and before.id == before.hardware_id:
        for problem in findings.problems:
            if problem.accelerator_id == now.id:
                problem.accelerator_id = before.id
        now.id = before.id
    for field, value in before.ListFields():
        if field.has_presence and not now.HasField(field.name):  # type: ignore[arg-type]
            setattr(now, field.name, value)
            now.stale = True


def _keep(findings: Findings, accelerators: list[Accelerator]) -> None:
    taken = {accelerator.id for accelerator in findings.accelerators}
    for accelerator in accelerators:
        if accelerator.id not in taken:
            accelerator.stale = True
            findings.accelerators.append(accelerator)


def _keep_slices(findings: Findings, earlier: list[Accelerator]) -> None:
    unread = _stale_ids(findings) - {accelerator.parent_id for accelerator in findings.accelerators}
    _keep(findings, [part for part in earlier if part.parent_id in unread])
    split = {accelerator.parent_id for accelerator in findings.accelerators}
    for accelerator in findings.accelerators:
        accelerator.allocatable = accelerator.allocatable and accelerator.id not in split


def _keep_links(findings: Findings, previous: InstanceInfo) -> None:
    stale_ids = _stale_ids(findings)
    for link in previous.links:
        for pair in itertools.combinations(stale_ids.intersection(link.accelerator_ids), 2):
            findings.connections.setdefault(frozenset(pair), (link.type, link.count or None))


def _keep_faults(findings: Findings, previous: InstanceInfo) -> None:
    """Keeps the faults of cards that no longer respond, so that they do not appear healthy."""
    stale_ids = _stale_ids(findings)
    reported = {(problem.code, problem.accelerator_id) for problem in findings.problems}
    findings.problems += [
        problem
        for problem in previous.problems
        if problem.accelerator_id in stale_ids and (problem.code, problem.accelerator_id) not in reported
    ]


def _keep_driver(findings: Findings, previous: InstanceInfo) -> None:
    before = next((driver for driver in previous.drivers if driver.vendor == findings.vendor), None)
    now = findings.driver or GpuDriver(vendor=findings.vendor)
    if before is None or (now.version and now.version != before.version):
        return
    merged = copy.deepcopy(before)
    merged.MergeFrom(now)
    merged.ClearField("stale")
    merged.stale = merged != now
    findings.driver = merged


def _list_as_gone(findings: Findings, cards: list[Accelerator]) -> list[str]:
    listed: list[Accelerator] = []
    for card in cards:
        if any(_same_card(card, other) for other in listed):
            continue
        # Its numbers and device nodes may belong to another card by now.
        for name in ("index", "render_node", "device_nodes", "allocatable", "stale"):
            card.ClearField(name)
        taken = {accelerator.id for accelerator in findings.accelerators}
        ids = (card.id, card.hardware_id, card.pci_address, f"lost-{card.pci_address or card.id}")
        card.id = next(
            (candidate for candidate in ids if candidate and candidate[0] != "/" and candidate not in taken),
            ids[-1],
        )
        findings.accelerators.append(card)
        findings.report(_gone(card), card)
        listed.append(card)
    return [card.id for card in listed]


def _gone(card: Accelerator) -> Problem:
    place = f" at {card.pci_address}" if card.pci_address else ""
    return Problem(
        code="gpu_lost",
        severity=SEVERITY_ERROR,
        message=f"The {card.name or 'accelerator'}{place} was here before and is gone.",
        cause="It fell off the PCI bus, or was taken out or replaced.",
        fix="Power off and check its seating and cables. If the change is meant, run `gpufleet host accept`.",
    )
