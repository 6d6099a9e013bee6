"""Slowed hardware, and GPUs that take no work, by the tool and by the library alike."""

import pytest

from gpufleet_accelerators import debouncing
from gpufleet_accelerators.detection import Detector
from gpufleet_accelerators.settings import Settings
from gpufleet_sim.nvidia import add_nvidia
from tests.support.hosts import codes, detect, found, problem
from tests.support.nvidia_smi import record_calls, reject, usable, wrap

BRAKE = {"clocks_event_reasons.hw_power_brake_slowdown": "Active"}
SLOW = {"clocks_event_reasons.hw_slowdown": "Active"}
HOT = {"clocks_event_reasons.hw_thermal_slowdown": "Active"}
WARM = {"clocks_event_reasons.sw_thermal_slowdown": "Active"}
IDLE = {"clocks_event_reasons.gpu_idle": "Active"}
NARROW = {"pcie.link.width.current": "8"}
BAD_ROUTE = {"fabric.health.summary": "Unhealthy", "fabric.health.route_unhealthy": "True"}
LIMITED = {"fabric.health.summary": "Limited Capacity", "fabric.health.bandwidth": "Degraded"}


@pytest.fixture(autouse=True)
def named_host(tree):
    tree.add_host("gpu-1")


@pytest.fixture
def by_both(tree, install):
    def by_both(**settings):
        from_tool = detect(tree)
        install(**settings)
        calls = record_calls(tree)
        from_library = detect(tree)
        assert calls() == []
        assert (from_library.info, from_library.health) == (from_tool.info, from_tool.health)
        return from_library

    return by_both


@pytest.mark.parametrize(
    ("readings", "settings", "code", "is_usable"),
    [
        (BRAKE | SLOW, {"BRAKE": 1, "SLOW": 1}, "power_brake", True),
        (HOT | SLOW, {"HOT": 1, "SLOW": 1}, "thermal_slowdown", True),
        (WARM, {"WARM": 1}, "thermal_slowdown", True),
        (SLOW, {"SLOW": 1}, "hardware_slowdown", True),
        (NARROW, {"WIDTH_1": 8}, "pcie_link_narrow", True),
        (BAD_ROUTE, {"BAD_ROUTE": 1}, "fabric_unhealthy", True),
        (LIMITED, {"LIMITED": 1}, "fabric_unhealthy", True),
        ({"fabric.health.route_unhealthy": "True"}, {"BAD_ROUTE": 1, "OLD": 1}, "fabric_unhealthy", True),
        ({"gpu_recovery_action": "Reboot"}, {"RECOVERY_1": 2}, "recovery_requested", False),
        ({"gpu_recovery_action": "Drain P2P"}, {"RECOVERY_1": 3}, "recovery_requested", False),
        ({"gpu_recovery_action": "Drain and Reset"}, {"RECOVERY_1": 4}, "gpu_needs_reset", False),
        (IDLE, {"IDLE": 1}, None, True),
        (IDLE | WARM, {"IDLE": 1, "WARM": 1}, None, True),
        ({"clocks_event_reasons.sw_power_cap": "Active"}, {"CAPPED": 1}, None, True),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_one_gpu_of_two(tree, by_both, readings, settings, code, is_usable):
    add_nvidia(tree, count=2, readings={1: readings})
    snapshot = by_both(**settings)
    assert (found(snapshot), usable(snapshot)) == ([(code, 1)] if code else [], [True, is_usable])


@pytest.mark.parametrize("down", [{1: 2}, {1: 18}, {0: 1, 1: 1}, {0: 18, 1: 18}], ids=str)
def test_nvlinks_that_are_down(tree, install, down):
    add_nvidia(tree, count=2, nvlinks_down=down)
    from_tool = detect(tree)
    install(**{f"DOWN_{gpu}": count for gpu, count in down.items()})
    assert found(from_tool) == [("nvlink_down", gpu) for gpu in down]
    assert ("all its" if down[1] == 18 else f"{down[1]} of 18") in from_tool.info.problems[-1].message
    assert detect(tree).info.problems == from_tool.info.problems


def test_nvlinks_that_sleep_are_sound(tree, install):
    add_nvidia(tree, count=2)
    install(DOWN_1=18, ASLEEP=1)
    assert codes(detect(tree)) == []


def test_cards_with_no_bridge_are_sound_beside_bridged_ones(tree, install):
    names = {gpu: {"name": "NVIDIA H100 PCIe"} for gpu in range(3)}
    add_nvidia(tree, count=3, readings=names, nvlinks_down={0: 6, 1: 6, 2: 18})
    assert codes(detect(tree)) == []
    install(BRIDGED=1, **{f"NAME_{gpu}": "NVIDIA H100 PCIe" for gpu in range(3)})
    assert codes(detect(tree)) == []


@pytest.mark.parametrize(
    ("path", "text"),
    [("proc/cpuinfo", "flags: fpu hypervisor"), ("proc/driver/nvidia/params", "NvLinkDisable: 1")],
)
def test_a_guest_may_have_no_nvlink_and_an_admin_may_turn_them_off(tree, path, text):
    add_nvidia(tree, count=2, nvlinks_down={0: 18, 1: 18})
    tree.write(path, text)
    assert codes(detect(tree)) == []


def test_links_to_a_gpu_in_mig_mode_are_rightly_down(tree):
    mig = {0: {"mig.mode.current": "Enabled"}}
    add_nvidia(tree, model="A100", count=4, readings=mig, nvlinks_down={0: 12, 1: 4, 2: 4, 3: 4})
    assert codes(detect(tree)) == ["mig_without_slices"]


def test_a_fabrics_health_that_only_the_xml_tells(tree):
    add_nvidia(tree, count=1)
    health = "<fabric><health><summary>Unhealthy</summary></health></fabric><mig_devices>"
    tool = tree.root / "usr/bin/nvidia-smi"
    tool.write_text(tool.read_text().replace("<mig_devices>", health))
    reject(tree, "fabric.health.*")
    assert codes(detect(tree)) == ["fabric_unhealthy"]


def test_gpus_that_are_protected_together_and_not_ready(tree, by_both):
    add_nvidia(tree, count=2)
    answers = '*"e -q") echo "Multi-GPU Mode : Protected PCIe"; exit;; *-grs) echo "Ready state: not-ready"'
    wrap(tree, f'case "$*" in {answers}; exit;; esac')
    assert codes(by_both(PROTECTED=1)) == ["confidential_gpu_not_ready"] * 2


def test_mig_turns_nvlinks_off(tree):
    add_nvidia(tree, count=2, mig=True, nvlinks_down={1: 18})
    assert codes(detect(tree)) == []


@pytest.mark.parametrize(
    ("slot", "state", "flags", "expected"),
    [
        (16, "P0", "", ["pcie_link_narrow"]),
        (8, "P0", "", []),
        (16, "P8", "", []),
        (16, "P0", "fpu hypervisor", []),
        (None, "P0", "", []),
    ],
    ids=["too narrow", "a slot of x8", "dozing", "a guest", "unknown"],
)
def test_a_card_is_held_against_its_slot(tree, slot, state, flags, expected):
    add_nvidia(tree, model="L40S", count=1, readings={0: NARROW | {"pstate": state}})
    tree.write("proc/cpuinfo", f"flags\t: {flags}")
    card = (tree.root / "sys/bus/pci/devices/0000:13:00.0").resolve()
    if slot:
        (card / "max_link_width").write_text("16\n")
        (card.parent / "max_link_width").write_text(f"{slot}\n")
    assert codes(detect(tree)) == expected


def test_a_driver_that_knows_the_reasons_by_their_old_names(tree):
    add_nvidia(tree, count=1, readings={0: BRAKE})
    tool = tree.root / "usr/bin/nvidia-smi"
    tool.write_text(tool.read_text().replace("clocks_event_reasons", "clocks_throttle_reasons"))
    assert codes(detect(tree)) == ["power_brake"]


def test_a_driver_that_lacks_a_field_still_tells_the_others(tree):
    add_nvidia(tree, count=1, readings={0: BRAKE | NARROW})
    reject(tree, "fabric.health.bandwidth")
    assert codes(detect(tree)) == ["power_brake", "pcie_link_narrow"]


@pytest.mark.parametrize(
    ("state", "expected"), [("not-ready", ["confidential_gpu_not_ready"]), ("ready", [])]
)
def test_a_confidential_gpu(tree, by_both, state, expected):
    add_nvidia(tree, count=1)
    answers = (
        f'*-f) echo "CC status: ON"; exit;; *-grs) echo "Confidential Compute GPUs Ready state: {state}"'
    )
    wrap(tree, f'case "$*" in {answers}; exit;; esac')
    snapshot = by_both(CC=1, CC_READY=int(state == "ready"))
    assert (codes(snapshot), usable(snapshot)) == (expected, [not expected])


def test_only_a_vgpu_needs_a_license(tree, install, monkeypatch):
    add_nvidia(tree, count=1)
    install(UNLICENSED=0)
    assert codes(detect(tree)) == []
    monkeypatch.setenv("NVML_VGPU", "0")
    snapshot = detect(tree)
    assert ("nvidia-gridd" in problem(snapshot, "vgpu_unlicensed").fix, usable(snapshot)) == (True, [False])
    monkeypatch.delenv("NVML_UNLICENSED")
    assert codes(detect(tree)) == []


def test_a_display_card(tree, by_both):
    add_nvidia(tree, count=2, readings={1: {"name": "NVIDIA DGX Display"}})
    snapshot = by_both(NAME_1="NVIDIA DGX Display")
    assert [each.display_only for each in snapshot.info.accelerators] == [False, True]


def test_the_library_of_the_gpu_operator(tree, install):
    add_nvidia(tree, count=2)
    from_tool = detect(tree).info
    install(folder="run/nvidia/driver/usr/lib64")
    (tree.root / "usr/bin/nvidia-smi").unlink()
    assert detect(tree).info == from_tool


def test_a_slowdown_shows_at_once_at_the_start_and_later_only_when_it_lasts(tree, monkeypatch):
    detector = Detector(Settings(root=tree.root))

    def is_told(seconds, is_braked):
        monkeypatch.setattr(debouncing, "time", type("Clock", (), {"monotonic": lambda: seconds}))
        add_nvidia(tree, count=1, readings={0: BRAKE if is_braked else {}})
        return codes(detector.detect()) == ["power_brake"]

    looks = [
        *[(0, True, True), (30, False, True), (60, True, True), (90, False, True), (120, False, False)],
        *[(150, True, False), (180, False, False), (210, True, False), (211, True, False)],
        # It has come back soon, so it must now stay away for long.
        *[(240, True, True), (270, False, True), (600, False, True), (870, False, False)],
    ]
    assert [is_told(seconds, seen) for seconds, seen, _ in looks] == [told for *_, told in looks]
