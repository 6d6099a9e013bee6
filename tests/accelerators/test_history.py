import shutil

import pytest

from gpufleet.common.v1.accelerator_pb2 import Accelerator, GpuDriver
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet_accelerators import detection, history, problems
from gpufleet_accelerators.findings import Findings
from gpufleet_sim.nvidia import add_nvidia
from tests.support.hosts import codes, detect
from tests.support.nvidia_smi import say, usable, wrap


def card(node, address, hardware_id=None, **more):
    path = f"/dev/dri/renderD{node}"
    facts = {"id": path, "render_node": path, "pci_id": "1002:74a1", "allocatable": True} | more
    return Accelerator(vendor="amd", pci_address=f"0000:{address}:00.0", hardware_id=hardware_id, **facts)


def carry_over(before, now, *, failed=False):
    findings = Findings("amd", list(now), lists_all=any(each.pci_id for each in now))
    if failed:
        findings.report(problems.probe_timeout("It hangs."))
    return history.carry_over(findings, InstanceInfo(accelerators=before), same_boot=True), findings


def test_renumbered_and_moved_cards_are_not_lost():
    before = [card(128, "05", "aa"), card(129, "06")]
    assert carry_over(before, [card(128, "06"), card(129, "45", "aa")])[0] == []


@pytest.mark.parametrize("failed", [False, True])
def test_a_lost_card_gives_up_a_render_node_that_another_has_now(failed):
    gone, findings = carry_over(
        [card(128, "05", "aa"), card(129, "06", "bb")], [card(128, "06", "bb")], failed=failed
    )
    assert gone == ["aa"]
    assert [(each.id, each.allocatable, each.render_node) for each in findings.accelerators] == [
        ("/dev/dri/renderD128", True, "/dev/dri/renderD128"),
        ("aa", False, ""),
    ]


def test_a_replaced_card_is_lost():
    assert carry_over([card(128, "05", "aa")], [card(128, "05", "bb")])[0] == ["aa"]


def test_splitting_a_card_anew_loses_nothing_and_a_split_card_is_lost_once():
    split = [card(128 + n, "05", f"a{n}", partition=n) for n in range(8)]
    assert carry_over(split, [card(128, "05", "aa")])[0] == []
    assert carry_over(split, [])[0] == ["a0"]


def test_an_integrated_gpu_is_itself_without_its_id():
    before = Accelerator(id="uuid", hardware_id="uuid", vendor="amd", integrated=True)
    gone, findings = carry_over(
        [before], [Accelerator(id="amd-0", vendor="amd", integrated=True)], failed=True
    )
    assert (gone, [each.id for each in findings.accelerators]) == ([], ["uuid"])


def test_a_new_driver_version_takes_nothing_from_the_old():
    findings = Findings("nvidia", driver=GpuDriver(vendor="nvidia", version="580"))
    findings.report(problems.probe_timeout("It hangs."))
    old = GpuDriver(vendor="nvidia", version="570", cuda_version="12.8")
    history.carry_over(findings, InstanceInfo(drivers=[old]), same_boot=False)
    assert findings.driver == GpuDriver(vendor="nvidia", version="580")


@pytest.mark.parametrize("options", [{}, {"wsl": True, "count": 1}, {"mig": True}], ids=str)
def test_a_failing_tool_leaves_everything_as_it_was_but_stale(tree, options):
    tree.add_host("a", wsl="wsl" in options)
    add_nvidia(tree, **options)
    before = detect(tree).info
    tree.add_tool(str(next(tree.root.rglob("nvidia-smi")).relative_to(tree.root)), "exit 1")
    first = detect(tree, before).info
    assert detect(tree, first).info == first
    assert all(each.stale for each in (*first.accelerators, *first.drivers))
    for each in (*first.accelerators, *first.drivers):
        each.stale = False
    assert sorted(first.accelerators, key=lambda e: e.id) == sorted(before.accelerators, key=lambda e: e.id)
    assert (first.drivers, first.links) == (before.drivers, before.links)


def test_a_fault_outlasts_a_failing_tool_but_not_a_reboot(tree):
    tree.add_host("a")
    add_nvidia(tree, count=1, readings={0: {"ecc.errors.uncorrected.volatile.total": "3"}})
    before = detect(tree).info
    tree.add_tool("usr/bin/nvidia-smi", "exit 1")
    during = detect(tree, before)
    assert ("ecc_uncorrectable" in codes(during), during.info.accelerators[0].allocatable) == (True, False)
    tree.add_host("a")
    assert "ecc_uncorrectable" not in codes(detect(tree, during.info))


def test_a_card_without_a_handle_keeps_its_id_and_name(tree):
    add_nvidia(tree, count=2)
    before = detect(tree).info
    add_nvidia(tree, count=2, lost=(1,))
    for path in tree.root.glob("proc/driver/nvidia/gpus/*/information"):
        path.unlink()
    snapshot = detect(tree, before)
    assert [(each.id, each.name) for each in snapshot.info.accelerators] == [
        (each.id, "H100") for each in before.accelerators
    ]
    assert [each.accelerator_id for each in snapshot.info.problems if each.code == "gpu_lost"] == [
        before.accelerators[1].id
    ]


@pytest.fixture
def seen_by_the_tool_alone(tree):
    add_nvidia(tree, count=2)
    for folder in ("sys", "proc", "dev"):
        shutil.rmtree(tree.root / folder)
    return detect(tree).info


def test_cards_are_lost_when_the_tool_says_that_there_are_none(tree, seen_by_the_tool_alone):
    say(tree, "No devices were found", 6)
    snapshot = detect(tree, seen_by_the_tool_alone)
    assert (usable(snapshot), codes(snapshot).count("gpu_lost")) == ([False, False], 2)


def test_no_card_is_lost_to_output_that_is_cut_short(tree, seen_by_the_tool_alone):
    wrap(tree, 'real "$@" | head -c -100; exit')
    snapshot = detect(tree, seen_by_the_tool_alone)
    assert (usable(snapshot), snapshot.gone_ids) == ([True, True], ())


def test_no_card_is_lost_to_a_probe_that_ends_halfway(tree, monkeypatch):
    def probe(machine, findings):
        findings.accelerators.append(card(128, "05", "aa"))
        raise OSError

    monkeypatch.setitem(detection.PROBES, "amd", probe)
    snapshot = detect(tree, InstanceInfo(accelerators=[card(128, "05", "aa"), card(129, "06", "bb")]))
    assert (usable(snapshot), snapshot.gone_ids) == ([True, True], ())
