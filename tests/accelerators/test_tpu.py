import pytest

from tests.support.devices import add_tpu
from tests.support.hosts import detect
from tests.support.vendor_tools import faults


@pytest.mark.parametrize(
    ("device", "name", "size_gb"),
    [("0063", "v5e", 16), ("0062", "v5p", 95), ("006f", "v6e", 32), ("0099", "", 0)],
)
def test_tpus_on_vfio_are_usable_and_never_sliced(tree, device, name, size_gb):
    for slot in (4, 5):
        add_tpu(tree, f"0000:00:0{slot}.0", device, group=slot - 4)
    snapshot = detect(tree)
    chips = snapshot.info.accelerators
    assert [each.device_nodes for each in chips] == [["/dev/vfio/0"], ["/dev/vfio/1"]]
    assert {(each.vendor, each.name, each.nominal_memory_gb) for each in chips} == {("google", name, size_gb)}
    assert all(each.allocatable and each.whole_host_only for each in chips)
    assert (faults(snapshot), snapshot.info.drivers[0].module) == ([], "vfio-pci")


def test_two_functions_are_one_v7x_chip(tree):
    for function in (0, 1):
        add_tpu(tree, f"0000:00:04.{function}", "0076", group=function)
    [chip] = detect(tree).info.accelerators
    assert (chip.name, chip.nominal_memory_gb, chip.device_nodes) == (
        "v7x",
        192,
        ["/dev/vfio/0", "/dev/vfio/1"],
    )


@pytest.mark.parametrize(("subsystem", "name"), [("0x004e", "v2"), ("0x004f", "v3")])
def test_the_first_generations_differ_by_subsystem(tree, subsystem, name):
    folder = tree.add_pci("0000:00:04.0", "1ae0:0027", class_code=0xFF0000, driver="accel")
    tree.write(f"{folder}/subsystem_device", subsystem)
    tree.write(f"{folder}/accel/accel2/dev")
    [chip] = detect(tree).info.accelerators
    assert (chip.name, chip.device_nodes, chip.allocatable) == (name, ["/dev/accel2"], True)
