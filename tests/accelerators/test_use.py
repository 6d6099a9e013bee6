"""Which processes use each accelerator, as the kernel tells it."""

import os
import threading

import pytest

from gpufleet.common.v1.usage_pb2 import HOLDER_KIND_PROCESS, AcceleratorUsage, Holder
from gpufleet_accelerators.amd import use as amd_use
from gpufleet_accelerators.capture import capture
from gpufleet_accelerators.detection import Detector
from gpufleet_accelerators.settings import Settings
from gpufleet_accelerators.use import descriptors
from gpufleet_sim import fleet
from gpufleet_sim.amd import FIRST_GPU_ID, KFD_PROCESSES, add_amd
from gpufleet_sim.gaudi import add_gaudi
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tenstorrent import add_tenstorrent
from tests.support.captures import everything_in
from tests.support.devices import add_neuron, add_tpu
from tests.support.hosts import detect, unpack
from tests.support.vendor_tools import pids

each_simulator = pytest.mark.parametrize("add", [add_nvidia, add_amd, add_tenstorrent, add_gaudi])


def hold(tree, pid, node, name="job"):
    tree.link("proc/1/fd/0", "dev/null")
    tree.add_process(pid, name)
    (tree.root / f"proc/{pid}/fd").mkdir()
    (tree.root / f"proc/{pid}/fd/3").symlink_to(node)


@each_simulator
def test_use_comes_and_goes_and_changes_nothing_else(tree, add):
    add(tree, count=2, busy=(1,))
    busy = detect(tree)
    first, second = (each.id for each in busy.info.accelerators)
    holder = Holder(kind=HOLDER_KIND_PROCESS, name="python3", user="ada", pid=pids(busy)[1][0])
    assert list(busy.usage.accelerators) == [
        AcceleratorUsage(accelerator_id=first),
        AcceleratorUsage(accelerator_id=second, holders=[holder]),
    ]
    add(tree, count=2)
    idle = detect(tree)
    assert (idle.info, idle.health, pids(idle)) == (busy.info, busy.health, [[], []])


@each_simulator
def test_a_capture_replays_use_under_other_names(tree, tmp_path, add):
    add(tree, count=2, busy=(1,))
    [_, [pid]] = pids(detect(tree))
    tree.add_process(pid, "nv-thesis")
    tree.write("etc/passwd", "quillon:x:1000:1000:::")
    tree.link(f"proc/{pid}/fd/9", "srv/diary")
    replayed = capture(Settings(root=tree.root), tmp_path / "made")
    [holder] = replayed.usage.accelerators[1].holders
    assert (pids(replayed), holder.name, holder.user) == ([[], [pid]], "program", "user")
    saved = everything_in(tmp_path / "made")
    assert [word for word in ("thesis", "quillon", "diary", "python3") if word in saved] == []


@each_simulator
def test_a_copy_has_the_use_under_its_own_ids(tree, add):
    add(tree, count=2, busy=(1,))
    original = detect(tree)
    assert pids(fleet.copy_of(original, "copy").detect()) == pids(original)


def test_a_user_without_an_account_is_a_number(tree):
    add_tenstorrent(tree, count=1, busy=(0,))
    tree.write("etc/passwd", "broken")
    assert detect(tree).usage.accelerators[0].holders[0].user == "1000"


def test_amd_needs_a_queue_or_memory_on_that_partition(tree):
    add_amd(tree, count=1, partitions=4)
    for partition in range(4):
        tree.write(f"{KFD_PROCESSES}/7/vram_{FIRST_GPU_ID + partition}", 4096 if partition == 1 else 0)
    tree.write(f"{KFD_PROCESSES}/7/queues/0/gpuid", FIRST_GPU_ID + 2)
    tree.write(f"{KFD_PROCESSES}/8/vram_{FIRST_GPU_ID}", "junk")
    assert pids(detect(tree)) == [[], [7], [7], []]
    tree.remove(KFD_PROCESSES)
    assert pids(detect(tree)) == [None] * 4


@pytest.mark.parametrize("hangs", [False, True])
def test_a_reader_fails_alone(tree, monkeypatch, hangs):
    add_amd(tree, count=1, tool=False)
    add_tenstorrent(tree, count=1, busy=(0,), tool=False)
    healthy, over, started = detect(tree), threading.Event(), []

    def fail(*_):
        started.append(True)
        over.wait(30 if hangs else 0)
        raise OSError

    monkeypatch.setattr(amd_use, "read", fail)
    detector = Detector(Settings(root=tree.root, total_seconds=2))
    snapshots = [detector.detect(), detector.detect()]
    over.set()
    for each in snapshots:
        assert (each.info, each.health, pids(each)) == (healthy.info, healthy.health, [None, [44000]])
    assert len(started) == (1 if hangs else 2)


def test_a_real_tenstorrent_tree(tree):
    unpack(tree, "tenstorrent/hosts/1x-p150b-node-6.json")
    assert [each for each in pids(detect(tree)) if each is not None] == [[4242]]


@pytest.mark.parametrize(
    ("text", "expected"), [("9\n7\n9", [7, 9]), ("8", []), ("0", [0]), ("7\njunk", None), ("-1", None)]
)
def test_tenstorrents_pids(tree, text, expected):
    add_tenstorrent(tree, count=1)
    tree.add_process(8, "tt-smi")
    tree.write("proc/driver/tenstorrent/0/pids", text)
    assert pids(detect(tree)) == [expected]


def test_gaudis_control_node_is_no_use(tree):
    add_gaudi(tree, count=1)
    hold(tree, 7, "/dev/accel/accel_controlD0")
    assert pids(detect(tree)) == [[]]


def test_tpus(tree):
    for group in (1, 11):
        add_tpu(tree, f"0000:00:{group:02}.0", "0063", group)
    hold(tree, 7, "/dev/vfio/11")
    assert pids(detect(tree)) == [[], [7]]


def test_neuron(tree):
    add_neuron(tree, 1)
    hold(tree, 7, "/dev/neuron0")
    hold(tree, 8, "/dev/neuron0", "neuron-monitor")
    assert pids(detect(tree)) == [[7]]


@pytest.mark.parametrize(
    ("name", "fdinfo", "expected"),
    [
        ("job", "drm-engine-render:\t0 ns\ndrm-engine-compute:\t9288864723 ns", [7]),
        ("job", "drm-cycles-ccs:\t12", [7]),
        ("game", "drm-engine-render:\t55 ns\ndrm-engine-compute:\t0 ns", []),
        ("job", "drm-engine-render:\t55 ns", None),
        ("Xorg", "drm-engine-render:\t55 ns", []),
    ],
)
def test_an_intel_gpu_is_used_by_those_who_computed_on_it(tree, name, fdinfo, expected):
    folder = tree.add_pci("0000:03:00.0", "8086:e20b", class_code=0x030000, driver="xe")
    tree.write(f"{folder}/drm/renderD128/dev")
    hold(tree, 7, "/dev/dri/renderD128", name)
    tree.write("proc/7/fdinfo/3", fdinfo)
    assert pids(detect(tree)) == [expected]


@pytest.mark.parametrize("obstacle", ["hidepid", "unreadable", "container", "too many"])
def test_a_search_that_cannot_be_complete_tells_nothing(tree, monkeypatch, obstacle):
    add_gaudi(tree, count=2, busy=(0,))
    if obstacle == "hidepid":
        tree.remove("proc/1")
    elif obstacle == "unreadable":
        tree.write("proc/9/fd")
    elif obstacle == "container":
        tree.link("proc/self/ns/pid", "pid:[4026532999]")
    else:
        monkeypatch.setattr(descriptors, "MAX_DESCRIPTORS", 1)
    assert pids(detect(tree)) == [None, None]


def test_the_search_reads_the_kernels_own_links(tree):
    tree.write("dev/accel0")
    (tree.root / "proc").mkdir()
    (tree.root / "proc/1").symlink_to(f"/proc/{os.getpid()}")
    with (tree.root / "dev/accel0").open() as node:
        found = descriptors.scan(f"{tree.root}/proc", ("/dev/accel0",))
        assert found == [("/dev/accel0", 1, node.fileno())]


@pytest.mark.parametrize(
    ("used_mib", "connector", "is_held"),
    [(300, "disabled", False), (3000, "disabled", True), (3000, "enabled", False), (90000, "enabled", True)],
)
def test_memory_that_kfd_does_not_explain(tree, used_mib, connector, is_held):
    [folder] = add_amd(tree, count=1)
    tree.write(f"{folder}/mem_info_vram_used", used_mib << 20)
    tree.write(f"{folder}/drm/card1/card1-DP-1/enabled", connector)
    assert [each.unlisted for each in detect(tree).usage.accelerators[0].holders] == [True] * is_held
