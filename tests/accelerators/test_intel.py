import pytest

from gpufleet_accelerators.intel import gpus
from gpufleet_sim.gaudi import MODELS, add_gaudi
from tests.support.devices import add_gpu
from tests.support.hosts import codes, detect, unpack
from tests.support.needs import corpus_file, corpus_names
from tests.support.vendor_tools import add_tool, assert_as_expected, calls, expected, faults, results

TOOL = "usr/bin/hl-smi"
HEADER = "index, name, bus_id, uuid, memory.total [MiB], driver_version\n"
NO_SYSFS = ("check_skipped", None)
ROW = "0, HL-225, 0000:33:00.0, 01P0-AA-BB-CC, 98304 MiB, 1.15.0-abc\n"


@pytest.mark.parametrize("name", [*corpus_names("intel/hosts/*"), *corpus_names("intel/sysfs/*")])
def test_a_tree_gives_its_expected_values(tree, name):
    unpack(tree, name)
    snapshot = detect(tree)
    assert_as_expected(snapshot, expected(name))
    assert faults(snapshot) == []
    assert all(each.allocatable != each.integrated for each in snapshot.info.accelerators)


@pytest.mark.parametrize("name", corpus_names("intel/hl-smi/*.csv"))
def test_the_tool_alone_gives_its_expected_values(tree, name):
    add_tool(tree, TOOL, corpus_file(name).read_bytes())
    assert_as_expected(detect(tree), expected(name))


@pytest.mark.parametrize("model", MODELS)
def test_a_simulated_gaudi_host_is_healthy(tree, model):
    tree.add_host("gaudi")
    add_gaudi(tree, model=model, count=2, driver="1.20.0-abc")
    snapshot = detect(tree)
    first = snapshot.info.accelerators[0]
    assert (codes(snapshot), results(snapshot)) == ([], {"device_status": "passed"})
    assert (first.name, first.id, first.index, first.module_id) == (model, first.hardware_id, 0, 1)
    assert first.device_nodes == [
        "/dev/accel/accel0",
        "/dev/accel/accel_controlD0",
        "/dev/infiniband/uverbs0",
    ]
    assert snapshot.info.drivers[0].version == "1.20.0-abc"


@pytest.mark.parametrize(
    ("folder", "node"),
    [
        ("sys/devices/virtual/accel/accel5/device", "/dev/accel/accel5"),
        ("sys/class/habanalabs/hl5", "/dev/hl5"),
    ],
)
def test_other_drivers_keep_their_attributes_elsewhere(tree, folder, node):
    tree.add_pci("0000:33:00.0", "1da3:1fff", class_code=0x120000, driver="habanalabs")
    for name, text in {
        "pci_addr": "0000:33:00.0",
        "module_id": 3,
        "status": "Operational",
        "device_type": "GAUDI4",
    }.items():
        tree.write(f"{folder}/{name}", text)
    snapshot = detect(tree)
    [gaudi] = snapshot.info.accelerators
    assert (gaudi.name, gaudi.index, gaudi.module_id, gaudi.device_nodes[0]) == ("Gaudi4", 5, 3, node)
    assert faults(snapshot) == []


@pytest.mark.parametrize(
    ("status", "code"),
    [
        ("Malfunction", "gpu_needs_reset"),
        ("Needs reset", "gpu_needs_reset"),
        ("In reset", "gpu_resetting"),
        ("In reset after device release", None),
    ],
)
def test_the_status_of_one_module(tree, status, code):
    first, _ = add_gaudi(tree, count=2)
    tree.write(f"{first}/status", status)
    snapshot = detect(tree)
    assert faults(snapshot) == ([(code, snapshot.info.accelerators[0].id)] if code else [])
    assert [each.allocatable for each in snapshot.info.accelerators] == [not code, True]


def test_a_field_that_an_old_driver_lacks_is_left_out(tree):
    add_tool(tree, TOOL, HEADER + ROW, first='case "$*" in *module_id*) echo "invalid field"; exit 1;; esac')
    snapshot = detect(tree)
    assert ([each.id for each in snapshot.info.accelerators], faults(snapshot)) == (
        ["01P0-AA-BB-CC"],
        [NO_SYSFS],
    )
    assert len(calls(tree)) == 2


def test_warnings_commas_and_unknown_values_in_the_csv(tree):
    add_tool(
        tree, TOOL, f"warning, a, b, c, d, e\n{HEADER}1, HL-225, rev B, 0000:34:00.0, N/A, [N/A], N/A\n{ROW}"
    )
    snapshot = detect(tree)
    odd, _ = snapshot.info.accelerators
    assert (odd.id, odd.name, odd.product, odd.memory_mib) == (
        "0000:34:00.0",
        "Gaudi2",
        "HL-225, rev B",
        98304,
    )
    assert (snapshot.info.drivers[0].version, faults(snapshot)) == ("1.15.0-abc", [NO_SYSFS])


def test_a_row_that_is_cut_short_is_a_failure(tree):
    add_tool(tree, TOOL, f"{HEADER}{ROW}1, HL-225, 0000:3")
    snapshot = detect(tree)
    assert (len(snapshot.info.accelerators), faults(snapshot)) == (1, [("probe_failed", None), NO_SYSFS])


def test_gaudis_driver_wins_and_its_tools_failure_spares_the_gpu(tree):
    add_gpu(tree, "0000:03:00.0", "e20b")
    add_gaudi(tree, count=1)
    add_tool(tree, TOOL, status=1)
    snapshot = detect(tree)
    assert [each.name for each in snapshot.info.accelerators] == ["ArcB580", "Gaudi3"]
    assert [each.module for each in snapshot.info.drivers] == ["habanalabs"]
    assert faults(snapshot) == [("probe_failed", "0000:d0:00.0")]


def test_a_crash_on_the_gpus_hides_no_gaudi(tree, monkeypatch):
    add_gaudi(tree, count=1)
    monkeypatch.setattr(gpus, "probe", lambda *_: 1 / 0)
    snapshot = detect(tree)
    assert ([each.name for each in snapshot.info.accelerators], faults(snapshot)) == (
        ["Gaudi3"],
        [("probe_failed", None)],
    )


def test_discrete_and_integrated_gpus(tree):
    add_gpu(tree, "0000:00:02.0", "a780", "i915")
    tree.write(f"{add_gpu(tree, '0000:03:00.0', 'e20b')}/tile0/physical_vram_size_bytes", hex(12 << 30))
    add_gpu(tree, "0000:04:00.0", "ffff")
    info = detect(tree).info
    assert [(each.id, each.memory_mib, each.allocatable) for each in info.accelerators] == [
        ("/dev/dri/renderD131", 12288, True),
        ("/dev/dri/renderD132", 0, True),
        ("/dev/dri/renderD128", 0, False),
    ]
    assert [(each.module, each.HasField("version")) for each in info.drivers] == [("xe", False)]
    assert all(each.allocatable for each in detect(tree, allow_integrated=True).info.accelerators)


def test_a_discrete_card_at_the_integrated_address_of_a_virtual_machine(tree):
    add_gpu(tree, "0000:00:02.0", "56c0", "i915")
    [gpu] = detect(tree).info.accelerators
    assert (gpu.name, gpu.nominal_memory_gb, gpu.integrated) == ("Flex170", 16, False)


def test_a_check_that_a_gaudi_skips_does_not_concern_a_gpu(tree):
    add_gpu(tree, "0000:03:00.0", "e20b")
    tree.add_pci("0000:33:00.0", "1da3:1020", class_code=0x120000, driver="habanalabs")
    assert faults(detect(tree)) == [("check_skipped", "0000:33:00.0")]


def test_a_gaudi_without_its_driver_does_not_hide_the_gpus_driver(tree):
    add_gpu(tree, "0000:03:00.0", "e20b")
    tree.add_pci("0000:33:00.0", "1da3:1020", class_code=0x120000)
    assert [each.module for each in detect(tree).info.drivers] == ["xe"]
