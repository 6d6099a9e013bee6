"""Whole hosts, as the kernel and nvidia-smi show them."""

import shutil

import pytest

from gpufleet.common.v1 import accelerator_pb2, health_pb2, problem_pb2
from gpufleet.common.v1.accelerator_pb2 import Accelerator, GpuDriver
from gpufleet_sim.nvidia import MODELS, add_nvidia
from tests.support.hosts import codes, detect, problem
from tests.support.nvidia_smi import MISMATCH, NOT_LOADED, UUID, record_calls, say, usable, wrap


@pytest.fixture(autouse=True)
def host(tree):
    tree.add_host("gpu-1", memory_gib=120)


def test_an_eight_gpu_server(tree):
    add_nvidia(tree)
    snapshot = detect(tree)
    last = snapshot.info.accelerators[7]
    assert last.id.startswith("GPU-")
    assert last == Accelerator(
        id=last.id,
        hardware_id=last.id,
        vendor="nvidia",
        name="H100",
        product="NVIDIA H100 80GB HBM3",
        memory_mib=81559,
        nominal_memory_gb=80,
        index=7,
        pci_address="0000:2c:00.0",
        pci_id="10de:2330",
        numa_node=1,
        compute_capability="9.0",
        device_nodes=["/dev/nvidia7"],
        allocatable=True,
    )
    assert list(snapshot.info.drivers) == [
        GpuDriver(
            vendor="nvidia", version="570.172.08", module="nvidia", cuda_version="12.8", open_module=True
        )
    ]
    [link] = snapshot.info.links
    assert (link.type, link.count, len(link.accelerator_ids)) == (accelerator_pb2.LINK_TYPE_NVLINK, 18, 8)
    assert codes(snapshot) == []
    assert snapshot.health.status == health_pb2.HEALTH_STATUS_HEALTHY


@pytest.mark.parametrize("model", MODELS)
def test_every_simulated_model_is_healthy_under_its_own_name(tree, model):
    add_nvidia(tree, model=model, count=1)
    snapshot = detect(tree)
    assert [each.name for each in snapshot.info.accelerators] == [model]
    assert codes(snapshot) == []


@pytest.mark.parametrize("count", [2, 16])
def test_the_children_do_not_grow_with_the_gpus(tree, count):
    add_nvidia(tree, count=count)
    calls = record_calls(tree)
    assert len(detect(tree).info.accelerators) == count
    assert [call.partition("=")[0] for call in calls()] == [
        "--query-gpu",
        "--version",
        "topo -m",
        "--query-gpu",
        "nvlink -s",
        "conf-compute -f",
        "conf-compute -q",
        "--query-compute-apps",
        "--query-gpu",
    ]


def test_a_driver_upgrade_keeps_the_cards(tree):
    add_nvidia(tree, count=2, driver="550.54.14")
    before = detect(tree).info
    add_nvidia(tree, count=2, driver="580.65.06")
    after = detect(tree, before).info
    assert after.accelerators == before.accelerators
    assert [(each.drivers[0].cuda_version, each.drivers[0].open_module) for each in (before, after)] == [
        ("12.4", False),
        ("13.0", True),
    ]


def test_a_root_with_only_the_tool(tree):
    add_nvidia(tree, model="L40S", count=4)
    for folder in ("sys", "proc", "dev"):
        shutil.rmtree(tree.root / folder)
    info = detect(tree).info
    assert [(each.nominal_memory_gb, each.numa_node) for each in info.accelerators] == [(48, 0)] * 2 + [
        (48, 1)
    ] * 2
    assert info.drivers[0].version == "570.172.08"
    assert {link.type for link in info.links} == {
        accelerator_pb2.LINK_TYPE_PCIE_SWITCH,
        accelerator_pb2.LINK_TYPE_CROSS_SOCKET,
    }
    assert {each.severity for each in info.problems} == {problem_pb2.SEVERITY_INFO}


def test_the_kernel_alone_shows_cards_and_driver(tree):
    add_nvidia(tree, model="L40S", count=2)
    with_tool = detect(tree).info
    (tree.root / "usr/bin/nvidia-smi").unlink()
    snapshot = detect(tree)
    assert [(each.id, each.product, each.nominal_memory_gb) for each in snapshot.info.accelerators] == [
        (each.id, "NVIDIA L40S", 48) for each in with_tool.accelerators
    ]
    assert not snapshot.info.accelerators[0].HasField("memory_mib")
    assert snapshot.info.drivers[0].version == "570.172.08"
    assert problem(snapshot, "tool_missing").severity == problem_pb2.SEVERITY_WARNING
    assert usable(snapshot) == [True, True]


def test_other_functions_of_the_vendor_are_no_gpus(tree):
    add_nvidia(tree, count=1)
    tree.add_pci("0000:13:00.1", "10de:22ba", class_code=0x040300, driver="snd_hda_intel")
    tree.add_pci("0000:05:00.0", "10de:22a3", class_code=0x068000)
    virtual_function = tree.add_pci("0000:13:00.4", "10de:2330", driver="nvidia")
    tree.link(f"{virtual_function}/physfn", "sys/bus/pci/devices/0000:13:00.0")
    snapshot = detect(tree)
    assert (usable(snapshot), codes(snapshot)) == ([True], [])


@pytest.mark.parametrize("driver", [None, "nouveau"])
def test_a_missing_driver_hides_the_failure_that_it_causes(tree, driver):
    tree.add_pci("0000:01:00.0", "10de:2684", class_code=0x030000, driver=driver)
    tree.write("usr/share/misc/pci.ids", "#\n10de  NVIDIA\n\t2684  AD102 [GeForce RTX 4090]\n10df  Other\n")
    say(tree, NOT_LOADED, 9)
    snapshot = detect(tree)
    [card] = snapshot.info.accelerators
    assert (card.id, card.name, card.pci_id, card.allocatable) == (
        "0000:01:00.0",
        "RTX4090",
        "10de:2684",
        False,
    )
    assert codes(snapshot) == ["driver_missing"]
    assert (driver or "modprobe") in problem(snapshot, "driver_missing").fix
    assert not snapshot.info.drivers


def test_a_passed_through_card_beside_a_usable_one(tree):
    add_nvidia(tree, count=1)
    tree.add_pci("0000:81:00.0", "10de:2330", driver="vfio-pci")
    snapshot = detect(tree)
    assert (usable(snapshot), codes(snapshot)) == ([True, False], ["gpu_passthrough"])


def test_no_tool_runs_when_every_card_is_passed_through(tree):
    tree.add_pci("0000:81:00.0", "10de:2330", driver="vfio-pci")
    say(tree, NOT_LOADED, 9)
    calls = record_calls(tree)
    assert (codes(detect(tree)), calls()) == (["gpu_passthrough"], [])


def test_a_leftover_tool_is_no_problem(tree):
    tree.add_pci("0000:00:00.0", "8086:1234", class_code=0x060000)
    say(tree, NOT_LOADED, 9)
    assert codes(detect(tree)) == []


def test_a_mismatch_names_both_versions_and_keeps_the_facts(tree):
    add_nvidia(tree, count=2)
    before = detect(tree).info
    add_nvidia(tree, count=2, library_version="570.195")
    assert (
        "(570.172.08) and its library (570.195)" in problem(detect(tree), "driver_library_mismatch").message
    )
    tree.write("usr/lib64/libnvidia-ml.so.570.195.03", "not a library")
    tree.link("usr/lib64/libnvidia-ml.so.1", "usr/lib64/libnvidia-ml.so.570.195.03")
    snapshot = detect(tree, before)
    assert "(570.195.03)" in problem(snapshot, "driver_library_mismatch").message
    assert [(each.memory_mib, each.allocatable) for each in snapshot.info.accelerators] == [
        (81559, False)
    ] * 2


def test_one_lost_gpu_leaves_the_others_usable(tree):
    add_nvidia(tree, count=4)
    before = detect(tree).info
    add_nvidia(tree, count=4, lost=(2,))
    snapshot = detect(tree, before)
    assert usable(snapshot) == [True, True, False, True]
    assert codes(snapshot) == ["gpu_lost"]
    assert problem(snapshot, "gpu_lost").accelerator_id == before.accelerators[2].id
    add_nvidia(tree, count=4)
    assert detect(tree, snapshot.info).info == before


@pytest.mark.parametrize("word", ["[GPU is lost]", "[Unknown Error]"])
@pytest.mark.parametrize("remark", ["", "Unable to determine the device handle for GPU0000:14:00.0: Lost"])
def test_a_lost_gpu_that_still_has_a_row(tree, word, remark):
    add_nvidia(tree, count=2, readings={1: dict.fromkeys(["uuid", "name", "memory.total", "pstate"], word)})
    wrap(tree, f"echo {remark}")
    snapshot = detect(tree)
    assert (usable(snapshot), codes(snapshot)) == ([True, False], ["gpu_lost"])
    assert snapshot.info.accelerators[1].name == "H100"


def test_an_old_tool_that_gives_up_at_a_lost_gpu(tree):
    add_nvidia(tree, count=3, lost=(0,))
    wrap(tree, 'case "$*" in *--id=1,2) ;; --query*) real "$@" | grep Unable; exit 15;; esac')
    snapshot = detect(tree)
    assert [each.memory_mib for each in snapshot.info.accelerators] == [0, 81559, 81559]
    assert (usable(snapshot), codes(snapshot)) == ([False, True, True], ["gpu_lost"])


def test_a_tool_that_names_only_the_lost_gpu_does_not_condemn_the_others(tree):
    add_nvidia(tree, count=2)
    say(tree, "Unable to determine the device handle for GPU 0000:14:00.0: Unknown Error", 255)
    assert usable(detect(tree)) == [True, False]


def test_a_card_that_the_driver_leaves_out_is_lost_unless_it_is_kept_from_us(tree):
    add_nvidia(tree, count=2)
    wrap(tree, 'real "$@" | grep -v "^1, "; exit')
    assert codes(detect(tree)) == ["gpu_lost"]
    (tree.root / "dev/nvidia1").unlink()
    snapshot = detect(tree)
    assert (usable(snapshot), codes(snapshot)) == ([True, False], ["gpu_hidden"])


def test_no_devices_on_a_host_with_a_card(tree):
    add_nvidia(tree, count=1)
    say(tree, "No devices were found", 6)
    assert codes(detect(tree)) == ["gpu_lost"]


def test_mig_slices_are_devices_under_their_parent(tree):
    add_nvidia(tree, model="H200", count=1, mig=True)
    parent, *slices = detect(tree).info.accelerators
    assert not parent.allocatable
    assert [(each.profile, each.memory_mib, each.nominal_memory_gb) for each in slices] == [
        ("3g.71gb", 71424, 71),
        ("1g.18gb", 16384, 18),
    ]
    assert {(each.id[:4], each.parent_id, each.name, each.allocatable) for each in slices} == {
        ("MIG-", parent.id, "H200", True)
    }


def test_mig_mode_without_slices_says_why_nothing_can_run(tree):
    add_nvidia(tree, count=1, readings={0: {"mig.mode.current": "Enabled"}})
    snapshot = detect(tree)
    assert (usable(snapshot), codes(snapshot)) == ([False], ["mig_without_slices"])


def test_a_vgpu_has_the_size_of_its_profile(tree):
    add_nvidia(tree, count=1, readings={0: {"name": "NVIDIA A10-4Q", "memory.total": "3838 MiB"}})
    [gpu] = detect(tree).info.accelerators
    assert (gpu.name, gpu.virtual, gpu.nominal_memory_gb) == ("A10", True, 4)


@pytest.mark.parametrize(
    ("product", "architecture", "memory_mib"),
    [("NVIDIA GB10", "x86_64", 122880), ("NVIDIA VR10", "aarch64", 122880), ("NVIDIA A40", "x86_64", 0)],
)
def test_unified_memory_is_the_hosts(tree, product, architecture, memory_mib):
    add_nvidia(tree, count=1, readings={0: {"name": product, "memory.total": "[N/A]"}})
    tree.write("proc/sys/kernel/arch", architecture)
    [gpu] = detect(tree).info.accelerators
    assert (gpu.memory_mib, gpu.unified_memory, gpu.allocatable) == (memory_mib, bool(memory_mib), True)


def test_a_jetson_with_and_without_the_tool(tree):
    tree.write("etc/nv_tegra_release", "# R36 (release), REVISION: 4.0, GCID: 1")
    tree.write("sys/firmware/devicetree/base/compatible", "nvidia,p3701-0000\0nvidia,tegra234\0")
    tree.add_pci("0001:00:00.0", "10de:229e", class_code=0x060400, driver="pcieport")
    without = detect(tree)
    say(tree, f"index, uuid, name, pci.bus_id, memory.total\n0, {UUID[4:]}, Orin (nvgpu), [N/A], [N/A]")
    with_tool = detect(tree)
    for snapshot in (without, with_tool):
        [gpu] = snapshot.info.accelerators
        assert (gpu.name, gpu.nominal_memory_gb, gpu.integrated, gpu.allocatable) == ("Orin", 128, True, True)
        assert snapshot.info.drivers[0].version == "36.4.0"
        assert set(codes(snapshot)) <= {"check_skipped"}
    assert gpu.id == UUID[4:]


@pytest.mark.parametrize("words", [MISMATCH, "Segmentation fault", None])
def test_the_librarys_file_tells_of_a_mismatch(tree, words):
    add_nvidia(tree, count=1)
    tree.write("usr/lib64/libnvidia-ml.so.580.65.06")
    (tree.root / "usr/bin/nvidia-smi").unlink()
    if words:
        say(tree, words, 18)
    message = problem(detect(tree), "driver_library_mismatch").message
    assert "(570.172.08) and its library (580.65.06)" in message
    tree.write("usr/lib64/libnvidia-ml.so.570.172.08")
    assert ("driver_library_mismatch" in codes(detect(tree))) == (words == MISMATCH)
