import json

from tests.support.devices import NODES, add_neuron
from tests.support.hosts import codes, detect
from tests.support.vendor_tools import add_tool, calls, faults, results

TOOL = "opt/aws/neuron/bin/neuron-ls"


def test_one_chip_needs_no_tool(tree):
    add_neuron(tree, 1)
    add_tool(tree, TOOL, status=1)
    snapshot = detect(tree)
    [chip], [driver] = snapshot.info.accelerators, snapshot.info.drivers
    assert (chip.vendor, chip.name, chip.nominal_memory_gb) == ("aws", "Inferentia2", 32)
    assert (chip.id, chip.device_nodes) == ("00000000000000a0", ["/dev/neuron0"])
    assert (driver.module, driver.version) == ("neuron", "2.26.10.0")
    assert (codes(snapshot), results(snapshot), calls(tree)) == ([], {"ecc": "passed"}, [])


def test_without_the_tool_no_node_is_guessed(tree):
    add_neuron(tree, 2, "7364")
    snapshot = detect(tree)
    assert [(each.name, each.allocatable, each.device_nodes) for each in snapshot.info.accelerators] == [
        ("Trainium2", True, [])
    ] * 2
    assert sorted(codes(snapshot)) == ["check_skipped", "tool_missing"]


def test_the_tool_pairs_nodes_with_chips(tree):
    add_neuron(tree, 2)
    add_tool(
        tree,
        TOOL,
        json.dumps([{"neuron_device": 0, "bdf": "00:11.0"}, {"neuron_device": 1, "bdf": "00:10.0"}]),
    )
    tree.write(f"{NODES}/neuron1/stats/hardware/mem_ecc_uncorrected", 4)
    snapshot = detect(tree)
    assert [(each.pci_address, each.index, each.allocatable) for each in snapshot.info.accelerators] == [
        ("0000:00:10.0", 1, False),
        ("0000:00:11.0", 0, True),
    ]
    assert faults(snapshot) == [("ecc_uncorrectable", "00000000000000a1")]


def test_a_root_without_a_bus_still_shows_its_chips(tree):
    tree.write(f"{NODES}/neuron0/info/architecture/device_name", "Trainium1")
    assert [each.name for each in detect(tree).info.accelerators] == ["Trainium"]
