"""Cards that are on the bus, and that the driver could not start."""

import pytest

from gpufleet_sim.nvidia import add_nvidia
from tests.support.hosts import codes, detect, found, write_log
from tests.support.nvidia_smi import usable

CARD = "0000:81:00.0"
LOADING = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  570.172.08"
INIT = f"NVRM: GPU {CARD}: RmInitAdapter failed! (0x62:0x55:1860)"
NAMED = f"NVRM: The NVIDIA GPU {CARD} (PCI ID: 10de:2330)\\x0aNVRM: installed in this system"
BAR = f"NVRM: This PCI I/O region is invalid:\\x0aNVRM: BAR1 is 0M @ 0x0 (PCI:{CARD})"
NO_ROOM = f"pci {CARD}: BAR 1: failed to assign [mem size 0x2000000000 64bit pref]"


@pytest.fixture(params=["nvidia-smi", "NVML"], autouse=True)
def host(request, tree):
    tree.add_host("gpu-1")
    add_nvidia(tree, count=1)
    if request.param == "NVML":
        request.getfixturevalue("install")()
        (tree.root / "usr/bin/nvidia-smi").unlink()


@pytest.mark.parametrize(
    ("driver", "messages", "code", "advice"),
    [
        ("nvidia", [LOADING, INIT], "gpu_init_failed", "Power the host off"),
        (None, [BAR, LOADING], "bar_unassigned", "Above 4G"),
        ("nvidia", [LOADING, BAR, INIT], "bar_unassigned", "Above 4G"),
        (
            "nvidia",
            [LOADING, f"{NAMED} requires use of the NVIDIA open kernel modules.", INIT],
            "open_module_required",
            "Install the open module",
        ),
        (
            None,
            [f"{NAMED} is not supported by open\\x0aNVRM: nvidia.ko", LOADING],
            "driver_unfit",
            "proprietary",
        ),
        (
            None,
            [f"{NAMED} is not supported by the\\x0aNVRM: NVIDIA 470", LOADING],
            "driver_unfit",
            "lists the",
        ),
        (None, [NO_ROOM, LOADING], "bar_unassigned", "Above 4G"),
        (
            "nvidia",
            [f"pci {CARD}: BAR 1 [mem size 0x10 64bit]: failed to assign", INIT],
            "bar_unassigned",
            "",
        ),
        ("nvidia", [NO_ROOM, f"pci {CARD}: BAR 1: assigned [mem 0x10-0x1f]", INIT], "gpu_init_failed", ""),
        ("nvidia", [LOADING, INIT, LOADING], "gpu_hidden", ""),
    ],
)
def test_the_log_names_the_cause(tree, driver, messages, code, advice):
    tree.add_pci(CARD, "10de:2330", driver=driver)
    write_log(tree, *messages)
    snapshot = detect(tree)
    assert (found(snapshot), usable(snapshot)) == ([(code, 1)], [True, False])
    assert advice in snapshot.info.problems[0].fix


def test_a_card_that_started_at_a_later_try_is_sound(tree):
    write_log(tree, LOADING, INIT.replace(CARD, "0000:13:00.0"))
    assert codes(detect(tree)) == []


def test_a_new_card_under_the_proprietary_module_needs_no_log(tree):
    tree.write("proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.172.08")
    tree.add_pci(CARD, "10de:2b85", driver="nvidia")
    assert found(detect(tree)) == [("open_module_required", 1)]


def test_an_old_driver_names_only_the_minor_number(tree):
    tree.add_pci(CARD, "10de:1db4", driver="nvidia")
    tree.write(f"proc/driver/nvidia/gpus/{CARD}/information", f"Bus Location: {CARD}\nDevice Minor: 2")
    write_log(tree, LOADING, "NVRM: rm_init_adapter failed for device bearing minor number 2")
    assert found(detect(tree)) == [("gpu_init_failed", 1)]
