"""Sorts logged Xids into faults of applications and of hardware, and lets old ones go."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR, SEVERITY_INFO, SEVERITY_WARNING, Problem
from gpufleet_accelerators import problems
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.nvidia import faults, fields, xid_log
from gpufleet_accelerators.nvidia.census import Device, State
from gpufleet_accelerators.nvidia.xid_log import FELL_OFF_THE_BUS, Xid

_APPLICATION = frozenset({8, 11, 13, 25, 31, 32, 39, 40, 41, 43, 45, 68, 69, 80, 94})
_FATAL = frozenset({46, 48, 62, 64, 74, 95, 110, 119, 120, 136, 140, 143, *range(144, 151), 155, 156, 158})
_REMAP_RECORDED = 63
_RECOVERY_ACTION_CHANGED = 154

# A reset leaves no line in the log. So an Xid counts for a while after the GPU answers again: briefly
# where the driver says that it needs no recovery, and longer where the driver is too old to say.
_SECONDS_IF_RECOVERED = 10 * 60
_SECONDS_IF_UNKNOWN = 24 * 60 * 60


def read(machine: Machine) -> list[Xid] | None:
    lines = machine.kernel_log(xid_log.LINES)
    return None if lines is None else xid_log.parse(lines)


def check(machine: Machine, findings: Findings, devices: list[Device], xids: list[Xid] | None) -> None:
    if xids is None:
        findings.skip_check(
            "xid",
            cause="The kernel log cannot be read.",
            fix="Run gpufleet as root, or let its user read the journal: `sudo usermod -aG adm $USER`.",
        )
        return
    uptime = re.match(r"[0-9]{1,12}", machine.read("proc/uptime") or "")

    def recent(among: Iterable[Xid], seconds: float) -> list[Xid]:
        return [
            xid
            for xid in among
            if not uptime or xid.seconds is None or int(uptime[0]) - xid.seconds < seconds
        ]

    by_address = defaultdict(list)
    for xid in xids:
        by_address[None if xid.from_switch else xid.address].append(xid)
    with findings.check("xid"):
        for device in devices:
            if device.state is not State.PASSED_THROUGH:
                for problem in _of_gpu(device, recent(by_address[device.record.pci_address], _span(device))):
                    findings.report(problem, device.record)
        if fatal := [
            xid for xid in recent(by_address[None], _SECONDS_IF_UNKNOWN) if xid.text.startswith("Fatal")
        ]:
            findings.report(_switch_fault(fatal))


def _span(device: Device) -> float:
    if device.state is not State.ANSWERS:
        return float("inf")
    return _SECONDS_IF_RECOVERED if device.gpu.text(fields.RECOVERY_ACTION) == "None" else _SECONDS_IF_UNKNOWN


def _of_gpu(device: Device, xids: list[Xid]) -> Iterator[Problem]:
    action = "None"
    pending: list[Xid] = []
    for xid in xids:
        if xid.number == _RECOVERY_ACTION_CHANGED:
            if changed := re.search(r" to 0x[0-9a-f]+ \(([^)]*)\)", xid.text):
                action = changed[1]
                pending = [] if action == "None" else pending
        elif xid.number != _REMAP_RECORDED and xid.number not in _APPLICATION:
            pending.append(xid)
    if any(xid.number == FELL_OFF_THE_BUS for xid in pending):
        yield problems.gpu_lost(f"{device.label} has fallen off the bus (Xid {FELL_OFF_THE_BUS}).")
    elif device.is_running and (problem := faults.of_recovery_action(device, action)):
        yield problem
    if hardware := [xid for xid in pending if xid.number != FELL_OFF_THE_BUS]:
        is_fatal = any(xid.number in _FATAL and "nonfatal" not in xid.text.lower() for xid in hardware)
        yield Problem(
            code="xid_hardware",
            severity=SEVERITY_ERROR if is_fatal else SEVERITY_WARNING,
            message=f"{device.label} logged a hardware or driver fault: Xid {_numbers(hardware)}.",
            cause="Its memory, firmware, power or links failed. `sudo dmesg | grep Xid` has the details.",
            fix=f"{faults.reset_fix(device)} If the fault returns: {faults.REPLACE}",
        )
    if application := [xid for xid in xids if xid.number in _APPLICATION]:
        yield Problem(
            code="xid_application",
            severity=SEVERITY_INFO,
            message=f"{device.label} logged an application's fault: Xid {_numbers(application)}.",
            cause="A program crashed on it, as by a bad memory access. The GPU is not at fault.",
            fix="Find the program with `sudo dmesg | grep Xid`, and restart it.",
        )


def _switch_fault(xids: list[Xid]) -> Problem:
    return Problem(
        code="nvswitch_fault",
        severity=SEVERITY_WARNING,
        message=f"An NVSwitch logged a fatal fault: SXid {_numbers(xids)}.",
        cause="A link failed, or the GPU at its end did. Work that spans GPUs may fail.",
        fix="Let running work finish, and run `sudo reboot`.",
    )


def _numbers(xids: list[Xid]) -> str:
    return ", ".join(map(str, sorted({xid.number for xid in xids})[:20]))
