"""What an earlier snapshot adds to a new one: facts that a failed probe lacks, and cards that are gone."""

import copy
import itertools

from gpufleet.common.v1.accelerator_pb2 import Accelerator, GpuDriver
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR, Problem
from gpufleet_accelerators.findings import Findings

_GONE_FIX = (
    "Power off, and check its seating and cables. If it was taken out on purpose, run `gpufleet host accept`."
)


def recall(findings: Findings, previous: InstanceInfo) -> list[str]:
    """Completes the findings, and returns the ids under which missing cards are now listed."""
    earlier = [copy.deepcopy(each) for each in previous.accelerators if each.vendor == findings.vendor]
    if findings.is_incomplete:
        already_gone = {problem.accelerator_id for problem in previous.problems if problem.fix == _GONE_FIX}
        _keep_accelerators(findings, [each for each in earlier if each.id not in already_gone], previous)
        _keep_driver(findings, previous)
    gone: list[Accelerator] = []
    for card in earlier:
        if not card.parent_id and not any(_same_card(card, each) for each in (*findings.accelerators, *gone)):
            gone.append(card)
    for card in gone:
        _list_as_gone(findings, card)
    return [card.id for card in gone]


def _same_card(one: Accelerator, other: Accelerator) -> bool:
    # Splitting a card anew changes its partitions' hardware ids, and not its address.
    split = one.HasField("partition") or other.HasField("partition")
    if one.hardware_id and other.hardware_id and not split:
        return one.hardware_id == other.hardware_id
    if one.pci_address and other.pci_address:
        return one.pci_address == other.pci_address
    return one.id == other.id


def _keep_accelerators(findings: Findings, earlier: list[Accelerator], previous: InstanceInfo) -> None:
    seen = findings.accelerators
    # Where the kernel lists cards, one that it leaves out is gone. Otherwise nobody knows.
    kernel_lists_cards = any(each.pci_id for each in seen)
    cards = [
        card
        for card in earlier
        if not card.parent_id and (not kernel_lists_cards or any(_same_card(card, each) for each in seen))
    ]
    kept: list[Accelerator] = []
    for card in cards:
        now = next(
            (each for each in seen if _same_card(card, each) and each.partition == card.partition), None
        )
        if now is not None:
            _fill_in(findings, now, card)
        elif not any(_same_card(card, each) for each in seen):
            kept.append(card)
    parents = {each.id for each in (*seen, *kept) if each.stale or each in kept}
    kept += [each for each in earlier if each.parent_id in parents and all(each.id != s.id for s in seen)]
    for each in kept:
        each.stale = True
    findings.accelerators += kept
    _keep_faults_and_links(findings, previous)


def _fill_in(findings: Findings, now: Accelerator, before: Accelerator) -> None:
    known = {field.name for field, _ in now.ListFields()}
    missing = [
        (field.name, value)
        for field, value in before.ListFields()
        if field.name not in known and field.has_presence
    ]
    for name, value in missing:
        setattr(now, name, value)
    now.stale = bool(missing)
    if now.stale and now.id == now.pci_address and before.id == before.hardware_id:
        for problem in findings.problems:
            if problem.accelerator_id == now.id:
                problem.accelerator_id = before.id
        now.id = before.id


def _keep_faults_and_links(findings: Findings, previous: InstanceInfo) -> None:
    stale_ids = {each.id for each in findings.accelerators if each.stale}
    reported = {(problem.code, problem.accelerator_id) for problem in findings.problems}
    findings.problems += [
        problem
        for problem in previous.problems
        if problem.accelerator_id in stale_ids and (problem.code, problem.accelerator_id) not in reported
    ]
    parents = {each.parent_id for each in findings.accelerators}
    for each in findings.accelerators:
        each.allocatable = each.allocatable and each.id not in parents
    for link in previous.links:
        for pair in itertools.combinations(stale_ids.intersection(link.accelerator_ids), 2):
            findings.connections.setdefault(frozenset(pair), (link.type, link.count or None))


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


def _list_as_gone(findings: Findings, card: Accelerator) -> None:
    # Its numbers and device nodes may belong to another card by now.
    for name in ("index", "render_node", "device_nodes", "allocatable", "stale"):
        card.ClearField(name)
    taken = {each.id for each in findings.accelerators}
    ids = (card.id, card.hardware_id, card.pci_address, f"lost-{card.pci_address or card.id}")
    card.id = next((each for each in ids if each and each[0] != "/" and each not in taken), ids[-1])
    findings.accelerators.append(card)
    place = f" at {card.pci_address}" if card.pci_address else ""
    problem = Problem(
        code="gpu_lost",
        severity=SEVERITY_ERROR,
        message=f"The {card.name or 'accelerator'}{place} was here before and is gone.",
        cause="It fell off the PCI bus, or was taken out or replaced.",
        fix=_GONE_FIX,
    )
    findings.report(problem, card)
