import threading

import pytest

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.problem_pb2 import SEVERITY_WARNING
from gpufleet_accelerators import detection, limits
from gpufleet_accelerators.detection import Detector
from gpufleet_accelerators.settings import Settings
from gpufleet_sim.amd import add_amd
from gpufleet_sim.gaudi import add_gaudi
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tenstorrent import add_tenstorrent
from tests.support.hosts import codes, detect, problem


@pytest.fixture
def mixed(tree):
    tree.add_host("mixed")
    add_nvidia(tree, model="L40S", count=2, driver="570.86.15")
    add_amd(tree, count=1, driver="6.12.12")
    return tree


def test_each_vendor_is_reported_with_its_driver(mixed):
    info = detect(mixed).info
    assert [each.name for each in info.accelerators] == ["MI300X", "L40S", "L40S"]
    assert {each.vendor: each.version for each in info.drivers} == {"amd": "6.12.12", "nvidia": "570.86.15"}


def test_vendors_are_probed_side_by_side(tree, tmp_path):
    add_nvidia(tree, count=1)
    add_tenstorrent(tree, count=1)
    for tool, other in (("nvidia-smi", "tt-smi"), ("tt-smi", "nvidia-smi")):
        [path] = tree.root.rglob(tool)
        real = path.rename(tmp_path / tool)
        meet = f"touch {real}.started; until [ -e {tmp_path}/{other}.started ]; do sleep 0.01; done"
        tree.add_tool(str(path.relative_to(tree.root)), f'{meet}; exec {real} "$@"')
    assert "probe_timeout" not in codes(detect(tree))


def test_a_probe_that_crashes_keeps_its_early_facts_and_hides_nobody(mixed, monkeypatch):
    def crash(_machine, findings):
        findings.accelerators.append(Accelerator(id="early", vendor="amd"))
        raise KeyError("shape")

    monkeypatch.setitem(detection.PROBES, "amd", crash)
    snapshot = detect(mixed)
    assert [each.vendor for each in snapshot.info.accelerators] == ["amd", "nvidia", "nvidia"]
    assert problem(snapshot, "probe_failed").vendor == "amd"


def test_a_probe_that_is_stuck_in_the_kernel_is_not_started_again(mixed, monkeypatch):
    release, starts, probe = threading.Event(), [], detection.PROBES["amd"]
    before = detect(mixed).info

    def stuck(machine, findings):
        starts.append(1)
        release.wait()
        probe(machine, findings)

    monkeypatch.setattr(detection, "PROBES", {"amd": stuck})
    detector = Detector(Settings(root=mixed.root, total_seconds=0.2))
    try:
        for _ in range(3):
            snapshot = detector.detect(before)
            assert codes(snapshot) == ["probe_timeout"]
            assert [(each.name, each.stale) for each in snapshot.info.accelerators] == [("MI300X", True)]
    finally:
        release.set()
    assert len(starts) == 1


def test_a_report_stays_small_whatever_a_probe_finds(tree, monkeypatch):
    def flood(_machine, findings):
        findings.accelerators += [Accelerator(id=str(n), product="\x1b" + "x" * 9999) for n in range(999)]

    monkeypatch.setitem(detection.PROBES, "amd", flood)
    snapshot = detect(tree)
    assert (len(snapshot.info.accelerators), codes(snapshot)) == (256, ["too_many_accelerators"])
    assert snapshot.info.accelerators[0].product == "\ufffd" + "x" * (limits.MAX_NAME - 1)


@pytest.mark.parametrize(
    ("add", "tool", "words"),
    [
        (add_amd, "docker", "Docker"),
        (add_nvidia, "nvidia-ctk", "NVIDIA Container Toolkit"),
        (add_gaudi, "habana-container-runtime", "Gaudi"),
    ],
)
def test_a_missing_container_runtime_is_a_warning_that_leaves_health_alone(tree, add, tool, words):
    tree.add_host("a")
    add(tree, count=1)
    before = detect(tree)
    (tree.root / "usr/bin" / tool).unlink()
    after = detect(tree)
    found = problem(after, "container_runtime_missing")
    assert (found.severity, words in found.message, codes(before)) == (SEVERITY_WARNING, True, [])
    assert (after.health, after.info.accelerators) == (before.health, before.info.accelerators)
