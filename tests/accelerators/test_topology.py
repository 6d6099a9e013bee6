import itertools
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from gpufleet.common.v1 import accelerator_pb2 as pb
from gpufleet_accelerators import topology
from gpufleet_accelerators.children import Children
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.settings import Settings
from gpufleet_sim.nvidia import add_nvidia
from tests.support.hosts import detect


def between(links, one, other):
    found = ((link.type, link.count or None) for link in links if {one, other} <= set(link.accelerator_ids))
    return next(found, None)


def test_the_pci_tree_tells_how_far_apart_cards_are(tree):
    port, switch = "0000:00:01.0", "0000:01:00.0"
    cards = {
        "0000:03:00.0": (0, (port, switch, "0000:02:00.0"), None),
        "0000:04:00.0": (0, (port, switch, "0000:02:01.0"), pb.LINK_TYPE_PCIE_SWITCH),
        "0000:07:00.0": (
            0,
            (port, switch, "0000:02:02.0", "0000:05:00.0", "0000:06:00.0"),
            pb.LINK_TYPE_PCIE_SWITCHES,
        ),
        "0000:08:00.0": (0, ("0000:00:02.0",), pb.LINK_TYPE_HOST_BRIDGE),
        "0000:41:00.0": (0, ("0000:40:01.0",), pb.LINK_TYPE_NUMA_NODE),
        "0000:81:00.0": (1, ("0000:80:01.0",), pb.LINK_TYPE_CROSS_SOCKET),
        "0000:c1:00.0": (-1, ("0000:c0:01.0",), None),
    }
    for address, (node, bridges, _) in cards.items():
        tree.add_pci(address, "10de:26b9", numa_node=node, bridges=bridges)
    info = detect(tree).info
    assert [each.numa_node if each.HasField("numa_node") else -1 for each in info.accelerators] == [
        node for node, _, _ in cards.values()
    ]
    for address, (_, _, link) in list(cards.items())[1:]:
        assert between(info.links, "0000:03:00.0", address) == (link and (link, None))


def test_eight_gpus_on_a_switch_are_one_link(tree):
    add_nvidia(tree, count=8)
    [link] = detect(tree).info.links
    assert (link.type, link.count, len(link.accelerator_ids)) == (pb.LINK_TYPE_NVLINK, 18, 8)


PAIRS = list(itertools.combinations("abcdefg", 2))
CONNECTIONS = [None, (pb.LINK_TYPE_NVLINK, 1), (pb.LINK_TYPE_NVLINK, 2), (pb.LINK_TYPE_CROSS_SOCKET, None)]


@given(st.lists(st.sampled_from(CONNECTIONS), min_size=len(PAIRS), max_size=len(PAIRS)))
def test_groups_say_exactly_what_the_pairs_said(connections):
    findings = Findings("nvidia", [pb.Accelerator(id=name) for name in "abcdefg"])
    for pair, connection in zip(PAIRS, connections, strict=True):
        if connection:
            findings.connect(*pair, *connection)
    links = topology.links(Machine(Settings(root=Path("/absent")), Children()), findings)
    assert [between(links, *pair) for pair in PAIRS] == connections
