"""How a vendor's accelerators are joined, to each other and to the CPUs."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from gpufleet.common.v1 import accelerator_pb2
from gpufleet.common.v1.accelerator_pb2 import Accelerator, Link, LinkType
from gpufleet_accelerators import pci
from gpufleet_accelerators.findings import Connection, Findings
from gpufleet_accelerators.machine import Machine

_Pair = frozenset[str]


def add_numa_nodes(machine: Machine, findings: Findings) -> None:
    for accelerator in findings.accelerators:
        if accelerator.pci_address and not accelerator.HasField("numa_node"):
            node = machine.read_int(f"{pci.folder_of(machine, accelerator.pci_address)}/numa_node")
            if node is not None and 0 <= node < 2**16:
                accelerator.numa_node = node


def links(machine: Machine, findings: Findings) -> list[Link]:
    """Every pair's connection, as few groups: eight GPUs on an NVSwitch are one link, not 28."""
    devices = [accelerator for accelerator in findings.accelerators if not accelerator.parent_id]
    branches = {device.id: _branch(machine, device) for device in devices}
    pairs: dict[Connection, list[_Pair]] = defaultdict(list)
    for one, other in itertools.combinations(devices, 2):
        pair = frozenset((one.id, other.id))
        if pair in findings.connections:
            pairs[findings.connections[pair]].append(pair)
        elif link := _pci_link(one, other, branches[one.id], branches[other.id]):
            pairs[link, None].append(pair)
    ids = [device.id for device in devices]
    covered: set[_Pair] = set()
    result: list[Link] = []
    for link, count in sorted(pairs, key=lambda connection: (connection[0], -(connection[1] or 0))):
        groups = _cover(ids, pairs[link, count], covered)
        result += [Link(type=link, count=count, accelerator_ids=group) for group in groups]
    return result


def _cover(ids: list[str], pairs: list[_Pair], covered: set[_Pair]) -> Iterator[list[str]]:
    """Groups of ids that together cover the pairs.

    A group may repeat a covered pair, since the first link wins.
    """
    allowed = covered.union(pairs)
    for pair in pairs:
        if pair not in covered:
            group = set(pair)
            for candidate in ids:
                if all(frozenset((candidate, member)) in allowed for member in group):
                    group.add(candidate)
            covered.update(map(frozenset, itertools.combinations(group, 2)))
            yield [member for member in ids if member in group]


def _branch(machine: Machine, accelerator: Accelerator) -> list[str]:
    """The host bridge, the bridges below it and the device. Empty if sysfs does not show them."""
    parts = pci.folder_of(machine, accelerator.pci_address).split("/") if accelerator.pci_address else []
    return list(itertools.dropwhile(lambda part: not (part.startswith("pci") and ":" in part), parts))


def _pci_link(
    one: Accelerator, other: Accelerator, branch: list[str], other_branch: list[str]
) -> LinkType.ValueType | None:
    if one.pci_address and one.pci_address == other.pci_address:
        return accelerator_pb2.LINK_TYPE_SAME_BOARD
    if not branch or not other_branch:
        return None
    shared = len(set(branch) & set(other_branch))
    if shared >= 2:
        # Below a switch's upstream port, each side has just a downstream port and the device.
        one_switch = max(len(branch), len(other_branch)) - shared <= 2
        return (
            accelerator_pb2.LINK_TYPE_PCIE_SWITCH if one_switch else accelerator_pb2.LINK_TYPE_PCIE_SWITCHES
        )
    if shared == 1:
        return accelerator_pb2.LINK_TYPE_HOST_BRIDGE
    if not (one.HasField("numa_node") and other.HasField("numa_node")):
        return None
    same_node = one.numa_node == other.numa_node
    return accelerator_pb2.LINK_TYPE_NUMA_NODE if same_node else accelerator_pb2.LINK_TYPE_CROSS_SOCKET
