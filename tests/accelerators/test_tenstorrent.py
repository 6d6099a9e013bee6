import json

import pytest

from gpufleet.common.v1.accelerator_pb2 import LINK_TYPE_SAME_BOARD
from gpufleet_accelerators.limits import MAX_ACCELERATORS
from gpufleet_sim.tenstorrent import MODELS, add_tenstorrent
from tests.support.hosts import codes, detect, unpack
from tests.support.needs import corpus_file, corpus_names
from tests.support.vendor_tools import add_tool, assert_as_expected, expected, faults, results

TOOL = "usr/local/bin/tt-smi"


def boards():
    return json.loads(corpus_file("tenstorrent/board-types.json").read_text()).values()


def names_and_sizes(tree):
    return [(each.name, each.memory_mib) for each in detect(tree).info.accelerators]


@pytest.mark.parametrize("name", corpus_names("tenstorrent/smi/*"))
def test_the_tool_alone_gives_its_expected_values(tree, name):
    add_tool(tree, TOOL, corpus_file(name).read_bytes())
    assert_as_expected(detect(tree), expected(name))


@pytest.mark.parametrize("name", corpus_names("tenstorrent/hosts/*"))
def test_a_tree_gives_its_expected_values(tree, name):
    host = unpack(tree, name)
    snapshot = detect(tree)
    assert_as_expected(snapshot, expected(name))
    nodes = [node for each in snapshot.info.accelerators if each.allocatable for node in each.device_nodes]
    assert nodes == [f"/{path}" for path in host["files"] if path.startswith("dev/tenstorrent/")]
    assert results(snapshot) == {"firmware": "passed", "thermal_trips": "passed"}


@pytest.mark.parametrize("source", ["card_type", "serial", "subsystem", "tool"])
def test_every_board_is_known_from_any_source(tree, source):
    chips = []
    for index, board in enumerate(boards()):
        address = f"0000:{index:02x}:00.0"
        folder = tree.add_pci(address, f"1e52:{board['pci_device'][2:]}", driver="tenstorrent")
        entry = f"{folder}/tenstorrent/tenstorrent!{index}"
        tree.write(f"{entry}/tt_card_type", board["tt_card_type"] if source == "card_type" else "unknown")
        tree.write(
            f"{entry}/tt_serial", f"{int(board['upi'], 16) << 36 | 1:016X}" if source == "serial" else ""
        )
        tree.write(f"{folder}/subsystem_device", board["upi"] if source == "subsystem" else "")
        chips += [
            {"board_info": {"bus_id": address, "board_type": each}} for each in board["tt_smi_board_type"]
        ]
    if source == "tool":
        add_tool(tree, TOOL, json.dumps({"device_info": chips}))
    assert names_and_sizes(tree) == [
        (board["name"], board["memory_mib_per_device_node"]) for board in boards()
    ]


@pytest.mark.parametrize("model", MODELS)
def test_a_simulated_board_is_one_accelerator_a_node_with_or_without_the_tool(tree, model):
    tree.add_host("tt")
    add_tenstorrent(tree, model=model, count=1)
    snapshot = detect(tree)
    assert (codes(snapshot), snapshot.info.drivers[0].version) == ([], "2.4.1")
    assert [each.name for each in snapshot.info.accelerators] == [model] * MODELS[model].nodes
    (tree.root / TOOL).unlink()
    assert detect(tree).info.accelerators == snapshot.info.accelerators


def test_the_two_chips_of_a_p300_are_linked(tree):
    add_tenstorrent(tree, model="p300", count=2)
    info = detect(tree).info
    ids = [each.id for each in info.accelerators]
    assert [link.accelerator_ids for link in info.links if link.type == LINK_TYPE_SAME_BOARD] == [
        ids[:2],
        ids[2:],
    ]


def test_the_modules_version_outranks_the_tools(tree):
    add_tenstorrent(tree, count=1, driver="1.34")
    tree.write("sys/module/tenstorrent/version", "2.0.0")
    assert detect(tree).info.drivers[0].version == "2.0.0"


def test_firmware_that_starts_to_tell_the_chips_id_makes_no_new_card(tree):
    [folder] = add_tenstorrent(tree, count=1)
    (tree.root / folder / "tt_asic_id").unlink()
    before = detect(tree).info
    add_tenstorrent(tree, count=1)
    assert detect(tree, before).info.accelerators == before.accelerators


def test_the_class_alone_shows_a_new_board_under_its_own_name(tree):
    tree.write("sys/class/tenstorrent/tenstorrent!3/tt_card_type", "q600a")
    [node] = detect(tree).info.accelerators
    assert (node.name, node.index, node.allocatable, node.HasField("memory_mib")) == ("q600", 3, True, False)


@pytest.mark.parametrize(
    ("attribute", "text", "code", "check"),
    [
        ("tt_heartbeat", 0xFFFFFFFF, "gpu_needs_reset", "firmware"),
        ("tt_therm_trip_count", 1, "thermal_shutdown", "thermal_trips"),
        ("tt_l1_dbe_count", 3, "ecc_uncorrectable", "ecc"),
    ],
)
def test_a_fault_concerns_one_card_and_clears_by_itself(tree, attribute, text, code, check):
    _, second = add_tenstorrent(tree, model="p150", count=2)
    tree.write(f"{second}/{attribute}", text)
    sick = detect(tree)
    assert (faults(sick), results(sick)[check]) == ([(code, sick.info.accelerators[1].id)], "failed")
    tree.write(f"{second}/{attribute}", 0)
    assert faults(detect(tree, sick.info)) == []


def test_a_flood_of_chips_is_cut_and_reported(tree):
    chips = [{"board_info": {"board_id": "5", "bus_id": f"{domain:04x}:01:00.0"}} for domain in range(5000)]
    add_tool(tree, TOOL, json.dumps({"device_info": chips}))
    snapshot = detect(tree)
    assert len(snapshot.info.accelerators) == MAX_ACCELERATORS
    assert "too_many_accelerators" in codes(snapshot)
