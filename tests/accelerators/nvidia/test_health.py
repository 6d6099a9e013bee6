import pytest

from gpufleet.common.v1 import health_pb2
from gpufleet.common.v1.health_pb2 import (
    HEALTH_STATUS_DEGRADED,
    HEALTH_STATUS_HEALTHY,
    HEALTH_STATUS_UNHEALTHY,
    HEALTH_STATUS_UNVERIFIED,
)
from gpufleet_sim.nvidia import add_nvidia
from tests.support.hosts import codes, detect, found, problem, write_log
from tests.support.nvidia_smi import usable, xid

LOADING = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  570.172.08"


@pytest.fixture(autouse=True)
def host(tree):
    tree.add_host("gpu-1")
    add_nvidia(tree, count=2)


def action(name):
    return xid(154, f"GPU recovery action changed from 0x0 (None) to 0x1 ({name})")


def statuses(snapshot):
    return [each.status for each in snapshot.health.accelerators]


def checks_with(snapshot, result):
    return [check.name for check in snapshot.health.checks if check.result == result]


@pytest.mark.parametrize(
    ("field", "word", "check", "code", "is_error"),
    [
        ("ecc.errors.uncorrected.volatile.total", "3", "ecc", "ecc_uncorrectable", True),
        ("remapped_rows.failure", "Yes", "row_remapping", "row_remap_failed", True),
        ("remapped_rows.pending", "Yes", "row_remapping", "row_remap_pending", False),
        ("retired_pages.pending", "Yes", "retired_pages", "page_retirement_pending", False),
        ("pstate", "[GPU requires reset]", "driver_state", "gpu_needs_reset", True),
        ("gpu_recovery_action", "Drain and Reset", "driver_state", "gpu_needs_reset", True),
        ("gpu_recovery_action", "Reboot", "driver_state", "recovery_requested", True),
        ("gpu_recovery_action", "Drain P2P", "driver_state", "recovery_requested", True),
        ("gpu_recovery_action", "Recover IMEX Domain", "driver_state", "recovery_requested", False),
        ("fabric.state", "In Progress", "fabric", "fabric_not_ready", True),
        ("fabric.status", "Insufficient Resources", "fabric", "fabric_not_ready", True),
    ],
)
def test_a_fault_concerns_one_gpu_and_goes_with_its_cause(tree, field, word, check, code, is_error):
    add_nvidia(tree, count=2, readings={1: {field: word}})
    snapshot = detect(tree)
    assert codes(snapshot) == [code]
    assert checks_with(snapshot, health_pb2.CHECK_RESULT_FAILED) == [check]
    assert usable(snapshot) == [True, not is_error]
    verdict = HEALTH_STATUS_UNHEALTHY if is_error else HEALTH_STATUS_DEGRADED
    assert statuses(snapshot) == [HEALTH_STATUS_HEALTHY, verdict]
    add_nvidia(tree, count=2)
    assert detect(tree, snapshot.info).health.status == HEALTH_STATUS_HEALTHY


def test_many_retired_pages(tree):
    counts = {"retired_pages.single_bit_ecc.count": "50", "retired_pages.double_bit.count": "10"}
    add_nvidia(tree, model="T4", count=2, readings={0: counts})
    assert codes(detect(tree)) == ["many_retired_pages"]


def test_a_check_for_what_the_card_lacks_is_not_listed(tree):
    add_nvidia(tree, model="RTX4090", count=2)
    assert [check.name for check in detect(tree).health.checks] == [
        "driver_state",
        "slowdown",
        "pcie_link",
        "xid",
    ]


@pytest.mark.parametrize(
    ("messages", "expected", "status"),
    [
        ([xid(13), xid(31), xid(43)], ["xid_application"], HEALTH_STATUS_HEALTHY),
        ([xid(63)], [], HEALTH_STATUS_HEALTHY),
        ([xid(48)], ["xid_hardware"], HEALTH_STATUS_UNHEALTHY),
        ([xid(145, "RLW_RXPIPE Nonfatal XC0")], ["xid_hardware"], HEALTH_STATUS_DEGRADED),
        ([xid(999)], ["xid_hardware"], HEALTH_STATUS_DEGRADED),
        ([xid(79), action("OS Reboot")], ["gpu_lost"], HEALTH_STATUS_UNHEALTHY),
        ([action("OS Reboot")], ["recovery_requested"], HEALTH_STATUS_UNHEALTHY),
        ([action("GPU Reset Required")], ["gpu_needs_reset"], HEALTH_STATUS_UNHEALTHY),
        ([xid(119), action("GPU Reset Required"), action("None")], [], HEALTH_STATUS_HEALTHY),
        ([xid(119), xid(79), LOADING], [], HEALTH_STATUS_HEALTHY),
    ],
)
def test_xids(tree, messages, expected, status):
    write_log(tree, LOADING, *messages)
    snapshot = detect(tree)
    assert codes(snapshot) == expected
    assert statuses(snapshot) == [HEALTH_STATUS_HEALTHY, status]


@pytest.mark.parametrize(
    ("numbers", "expected", "is_usable", "advice"),
    [
        ((14, 37, 38, 44, 63, 66, 92, 106, 107, 108, 121, 137), None, True, ""),
        (
            (8, 11, 13, 31, 43, 45, 68, 69, 70, 77, 80, 96, 105, 126, 139),
            "xid_application",
            True,
            "restart it",
        ),
        ((94,), "memory_error_contained", True, "Restart that program"),
        (
            (46, 48, 62, 64, 74, 95, 109, 110, 119, 120, 136, 140, 143, 158),
            "xid_hardware",
            False,
            "--gpu-reset",
        ),
        ((54,), "xid_hardware", True, "power cables"),
        ((151,), "xid_hardware", False, "virtual machine"),
        ((999,), "xid_hardware", True, "nvidia-bug-report"),
    ],
)
def test_an_xid_gets_the_action_of_the_catalogue(tree, numbers, expected, is_usable, advice):
    for number in numbers:
        write_log(tree, xid(number))
        snapshot = detect(tree)
        assert (codes(snapshot), usable(snapshot)) == ([expected] * bool(expected), [True, is_usable]), number
        assert all(advice in each.fix and f"Xid {number}" in each.message for each in snapshot.info.problems)
        assert not is_usable or not any("replace" in each.fix.lower() for each in snapshot.info.problems)


def test_the_xids_of_one_failure_are_one_fault(tree):
    tree.write("proc/uptime", "9000.00 1.00")
    burst = [(100, xid(48)), (101, xid(94)), (102, xid(13)), (103, action("None"))]
    write_log(tree, *burst, (200, xid(119)), (300, xid(119)), (5000, xid(109)), (8999, xid(31)))
    snapshot = detect(tree)
    faults = [(each.xids, each.age_seconds) for each in snapshot.logged_faults]
    assert faults == [([48, 94], 8900), ([119], 8800), ([109], 4000)]
    assert found(snapshot) == [("xid_application", 1)]


@pytest.mark.parametrize(
    ("recovery_action", "counts_at", "is_gone_at"), [("None", 600, 800), ("[N/A]", 80_000, 90_000)]
)
def test_an_xid_lapses_once_the_gpu_answers_again(tree, recovery_action, counts_at, is_gone_at):
    add_nvidia(tree, count=2, readings={1: {"gpu_recovery_action": recovery_action}})
    write_log(tree, xid(119))
    tree.write("proc/uptime", f"{counts_at}.25 1.00")
    assert usable(detect(tree)) == [True, False]
    tree.write("proc/uptime", f"{is_gone_at}.25 1.00")
    assert codes(detect(tree)) == []


def test_an_xid_does_not_lapse_while_nobody_can_ask_the_gpu(tree):
    (tree.root / "usr/bin/nvidia-smi").unlink()
    write_log(tree, xid(79))
    tree.write("proc/uptime", "9000000.00 1.00")
    assert usable(detect(tree)) == [True, False]


def test_a_repeated_xid_changes_no_fact(tree):
    write_log(tree, xid(31))
    before = detect(tree).info
    write_log(tree, xid(31), xid(31, "pid=2, name=other"))
    assert detect(tree).info == before


def test_a_card_that_fell_off_as_the_driver_loaded(tree):
    fell = "NVRM: The NVIDIA GPU 0000:81:00.0\\x0aNVRM: (PCI ID: 10de:2330) has\\x0aNVRM: fallen off the bus"
    write_log(tree, fell, LOADING)
    assert usable(detect(tree)) == [True, True, False]
    tree.add_pci("0000:81:00.0", "10de:2330")
    assert codes(detect(tree)) == ["gpu_lost"]


def test_a_fatal_sxid_degrades_the_host_and_withdraws_nothing(tree):
    write_log(tree, "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 3")
    assert codes(detect(tree)) == []
    write_log(tree, "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 3")
    snapshot = detect(tree)
    assert (codes(snapshot), usable(snapshot)) == (["nvswitch_fault"], [True, True])


def test_an_unreadable_kernel_log_is_a_skipped_check(tree):
    (tree.root / "dev/kmsg").unlink()
    snapshot = detect(tree)
    assert checks_with(snapshot, health_pb2.CHECK_RESULT_SKIPPED) == ["xid"]
    assert snapshot.health.status == HEALTH_STATUS_UNVERIFIED


@pytest.mark.parametrize("tool", ["journalctl", "dmesg"])
def test_the_kernel_log_through_a_tool(tree, tool):
    (tree.root / "dev/kmsg").unlink()
    tree.add_tool(f"usr/bin/{tool}", f"echo '[  100.000000] {xid(48)}'")
    assert "Xid 48" in problem(detect(tree), "xid_hardware").message


@pytest.mark.parametrize(("model", "still_usable"), [("A100", False), ("H100", True)])
def test_a_stopped_fabric_manager(tree, model, still_usable):
    add_nvidia(tree, model=model, count=2)
    tree.add_pci("0000:05:00.0", "10de:1af1", class_code=0x068000, driver="nvidia-nvswitch")
    assert codes(detect(tree)) == ([] if still_usable else ["check_skipped"])
    tree.write("proc/1/comm", "systemd")
    snapshot = detect(tree)
    assert (codes(snapshot), usable(snapshot)) == (["fabric_manager_stopped"], [still_usable] * 2)
    tree.write("proc/812/comm", "nv-fabricmanage")
    assert codes(detect(tree)) == []


def test_a_null_device_is_no_kernel_log(tree):
    (tree.root / "dev/kmsg").unlink()
    (tree.root / "dev/kmsg").symlink_to("/dev/null")
    assert checks_with(detect(tree), health_pb2.CHECK_RESULT_SKIPPED) == ["xid"]


@pytest.mark.parametrize(("count", "status"), [("0", HEALTH_STATUS_HEALTHY), ("2", HEALTH_STATUS_UNHEALTHY)])
def test_a_reading_that_one_gpu_lacks_leaves_just_that_one_unverified(tree, count, status):
    ecc = "ecc.errors.uncorrected.volatile.total"
    add_nvidia(tree, count=2, readings={0: {ecc: count}, 1: {ecc: "[Unknown Error]"}})
    snapshot = detect(tree)
    assert statuses(snapshot) == [status, HEALTH_STATUS_UNVERIFIED]
    assert "ecc" not in checks_with(snapshot, health_pb2.CHECK_RESULT_PASSED)
