import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet_accelerators import pci
from gpufleet_accelerators.children import Children
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.settings import Settings


def scan(tree, vendor):
    return pci.scan(Machine(Settings(root=tree.root), Children()), vendor)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("00000000:3B:00.0", "0000:3b:00.0"),
        ("3b:00", "0000:3b:00.0"),
        ("10000:e1:00.1", "10000:e1:00.1"),
        ("N/A", None),
    ],
)
def test_any_spelling_of_an_address(text, address):
    assert pci.normal_address(text) == address


@given(st.text("0123456789abcDEF:. ", max_size=16))
def test_a_normal_address_stays_as_it_is(text):
    address = pci.normal_address(text)
    assert address is None or pci.normal_address(address) == address


@pytest.mark.parametrize("absent", [["uevent"], ["vendor", "device", "class", "driver"]])
def test_either_the_event_or_the_attributes_describe_a_device(tree, absent):
    folder = tree.add_pci("0000:03:00.0", "1002:74a1", class_code=0x120000, driver="amdgpu")
    tree.add_pci("0000:04:00.0", "8086:1234")
    for name in absent:
        (tree.root / folder / name).unlink()
    assert scan(tree, 0x1002) == [pci.PciDevice("0000:03:00.0", folder, 0x1002, 0x74A1, 0x120000, "amdgpu")]


def test_a_device_that_has_just_vanished_is_left_out(tree):
    tree.link("sys/bus/pci/devices/0000:03:00.0", "sys/devices/pci0000:00/0000:03:00.0")
    assert scan(tree, 0x1002) == []
