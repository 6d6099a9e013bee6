import json

import pytest

from gpufleet.common.v1.accelerator_pb2 import LINK_TYPE_XGMI
from gpufleet.common.v1.health_pb2 import HEALTH_STATUS_HEALTHY
from tests.support.hosts import codes, detect, problem, unpack
from tests.support.needs import corpus_file, corpus_names
from tests.support.vendor_tools import add_tool, assert_as_expected, calls, expected, faults

TOOL = "usr/bin/amd-smi"
TREES = [*corpus_names("amd/hosts/*"), *corpus_names("amd/kfd/*"), *corpus_names("amd/sysfs/*")]


@pytest.mark.parametrize("name", TREES)
def test_a_tree_gives_its_expected_values(tree, name):
    unpack(tree, name)
    snapshot, wanted = detect(tree), expected(name)
    assert_as_expected(snapshot, wanted)
    usable = [each for each in snapshot.info.accelerators if each.allocatable]
    assert len(usable) == sum(not device.get("integrated") for device in wanted["devices"])
    assert len({each.pci_address for each in usable}) == (wanted["physical_count"] if usable else 0)
    assert len({each.hardware_id for each in usable}) == len(usable)
    assert all(each.id == (each.render_node or each.pci_address) for each in snapshot.info.accelerators)


@pytest.mark.parametrize("name", corpus_names("amd/sysfs/*"))
def test_the_drm_class_alone_is_enough(tree, name):
    for path, text in json.loads(corpus_file(name).read_text()).items():
        if not path.startswith("sys/bus"):
            tree.write(path, text)
    assert_as_expected(detect(tree), expected(name))


@pytest.mark.parametrize("name", corpus_names("amd/smi/static-*"))
def test_the_tool_alone_gives_its_expected_values(tree, name):
    add_tool(tree, TOOL, corpus_file(name).read_bytes())
    assert_as_expected(detect(tree), expected(name))
    assert len(calls(tree)) == 1


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("driver-not-initialized", "probe_failed"),
        ("missing-groups", "permission_denied"),
        ("permission-preamble", "permission_denied"),
        ("rocm-smi-no-json", "probe_failed"),
        ("wsl2-driver-not-loaded", "probe_failed"),
    ],
)
def test_a_complaining_tool_leaves_the_kernels_facts(tree, name, code):
    add_tool(tree, TOOL, stderr=corpus_file(f"amd/smi/error-{name}.txt").read_text(), status=1)
    unpack(tree, "amd/sysfs/rx6900xt.json")
    snapshot = detect(tree)
    assert faults(snapshot) == [(code, None)]
    assert [(each.name, each.allocatable) for each in snapshot.info.accelerators] == [("RX6900XT", True)]


def test_output_after_a_complaint_is_read(tree):
    parts = ("error-permission-preamble.txt", "static-mi300x-vf.json")
    add_tool(tree, TOOL, "".join(corpus_file(f"amd/smi/{part}").read_text() for part in parts))
    snapshot = detect(tree)
    assert [(each.name, each.virtual) for each in snapshot.info.accelerators] == [("MI300X", True)]
    assert "usermod" in problem(snapshot, "permission_denied").fix


def test_in_wsl_a_driver_that_is_not_loaded_is_not_missing(tree):
    tree.add_host("desktop", wsl=True)
    add_tool(tree, TOOL, stderr=corpus_file("amd/smi/error-wsl2-driver-not-loaded.txt").read_text(), status=1)
    snapshot = detect(tree)
    assert codes(snapshot) == ["tool_missing"]
    assert "rocminfo" in problem(snapshot, "tool_missing").message


def test_a_whole_host_is_healthy_and_one_hive(tree):
    host = unpack(tree, "amd/hosts/8x-mi300x.json")
    snapshot = detect(tree)
    assert snapshot.health.status == HEALTH_STATUS_HEALTHY
    assert [(link.type, link.accelerator_ids) for link in snapshot.info.links] == [
        (LINK_TYPE_XGMI, host["expect"]["render_nodes"])
    ]
    assert {(each.compute_capability, each.nominal_memory_gb) for each in snapshot.info.accelerators} == {
        ("gfx942", 192)
    }


def test_two_hives_are_two_links(tree):
    unpack(tree, "amd/kfd/8x-mi210-two-xgmi-hives.json")
    info = detect(tree).info
    assert [(link.type, len(link.accelerator_ids)) for link in info.links] == [(LINK_TYPE_XGMI, 4)] * 2
    assert {each.compute_capability for each in info.accelerators} == {"gfx90a"}
    assert {each.numa_node for each in info.accelerators} == {0, 1}


def test_the_radeon_driver_cannot_compute(tree):
    unpack(tree, "amd/sysfs/hd7870-radeon-driver.json")
    snapshot = detect(tree)
    assert "bound to radeon" in problem(snapshot, "driver_missing").message
    assert not snapshot.info.drivers


def test_every_pci_id_has_its_name_and_traits(tree):
    names = json.loads(corpus_file("amd/pci-ids.json").read_text())
    traits = json.loads(corpus_file("amd/pci-id-traits.json").read_text())
    cases = [(device, None, name) for device, name in names.items()]
    cases += [(device, *case) for device, each in traits["name_by_revision"].items() for case in each.items()]
    for bus, (device, revision, _) in enumerate(cases):
        folder = tree.add_pci(f"0000:{bus:02x}:00.0", f"1002:{device[2:]}", driver="amdgpu")
        tree.write(f"{folder}/revision", revision or "")
    assert [(each.name, each.integrated, each.virtual) for each in detect(tree).info.accelerators] == [
        # The corpus lists neither the MI300A as integrated nor the V710's second id as virtual.
        (name, device in (*traits["integrated"], "0x74a0"), device in (*traits["virtual_function"], "0x7461"))
        for device, _, name in cases
    ]
