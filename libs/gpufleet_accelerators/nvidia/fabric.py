"""Checks the NVSwitch fabric, without which CUDA does not start on the hosts that have one."""

from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR, SEVERITY_WARNING, Problem
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.nvidia import fields
from gpufleet_accelerators.nvidia.devices import Device

_PID_FILE = "run/nvidia-fabricmanager/nv-fabricmanager.pid"
# The kernel keeps 15 characters of a process's name.
_PROCESS = "nv-fabricmanager"[:15]
_FIX = (
    "Run `sudo systemctl enable --now nvidia-fabricmanager`. Its version must be the driver's; "
    "`journalctl -u nvidia-fabricmanager` says why it stopped."
)


def check(machine: Machine, findings: Findings, devices: list[Device], *, has_nvswitch: bool) -> None:
    running = [device for device in devices if device.is_running]
    members = [device for device in running if device.gpu.text(fields.FABRIC_STATE)]
    if not members and not (has_nvswitch and running):
        return
    is_managed = _manager_runs(machine) if has_nvswitch else None
    if not members and is_managed is None:
        findings.skip_check(
            "fabric",
            cause="The driver does not report the fabric's state, and the host's processes are not visible.",
            fix="Run gpufleet as root on the host, or in a container with `--pid host`.",
        )
        return
    with findings.check("fabric"):
        outside = [device for device in members if not _has_joined(device)]
        if is_managed is False:
            findings.report(_manager_stopped(has_formed=len(outside) < len(members)))
        for device in outside:
            findings.report(_not_ready(device), device.record)
        for device in filter(_has_joined, members):
            findings.report_debounced("fabric_unhealthy", device.record, _unhealthy(device))


def _has_joined(device: Device) -> bool:
    status = device.gpu.raw.get(fields.FABRIC_STATUS, "Success")
    succeeded = "success" in status.lower() or device.gpu.lacks(fields.FABRIC_STATUS)
    return device.gpu.text(fields.FABRIC_STATE) == "Completed" and succeeded


def _manager_runs(machine: Machine) -> bool | None:
    pid = machine.read_int(_PID_FILE)
    if pid and machine.read(f"proc/{pid}/comm") == _PROCESS:
        return True
    if machine.read("proc/1/comm") not in ("systemd", "init"):
        return None
    return any(machine.read(f"proc/{name}/comm") == _PROCESS for name in machine.names("proc", "[0-9]+"))


def _manager_stopped(*, has_formed: bool) -> Problem:
    return Problem(
        code="fabric_manager_stopped",
        # GPUs that have joined the fabric stay in it until they are reset.
        severity=SEVERITY_WARNING if has_formed else SEVERITY_ERROR,
        message="This host has NVSwitches, and nv-fabricmanager is not running.",
        cause="It is not installed or enabled, or it was not upgraded with the driver.",
        fix=_FIX,
    )


def _not_ready(device: Device) -> Problem:
    return Problem(
        code="fabric_not_ready",
        severity=SEVERITY_ERROR,
        message=f"{device.label} has not joined the NVLink fabric, so CUDA fails with error 802.",
        cause="The fabric manager is stopped, or could not train this GPU's links.",
        fix=_FIX,
    )


def _unhealthy(device: Device) -> Problem | None:
    gpu = device.gpu
    summary = (gpu.text(fields.FABRIC_HEALTH) or "Healthy").lower()
    signs = {
        f"the driver calls it {summary}": summary != "healthy",
        "a route is unhealthy": gpu.is_set(fields.FABRIC_ROUTE_UNHEALTHY),
        "its bandwidth is degraded": gpu.text(fields.FABRIC_BANDWIDTH) == "Degraded",
    }
    if not any(signs.values()):
        return None
    return Problem(
        code="fabric_unhealthy",
        severity=SEVERITY_WARNING,
        message=f"{device.label} is in an NVLink fabric that is not sound: "
        f"{', and '.join(sign for sign, is_seen in signs.items() if is_seen)}.",
        cause="A link, a switch or the fabric's configuration is faulty. Work that spans GPUs may fail.",
        fix="`nvidia-smi -q | grep -A12 Fabric` and the fabric manager's log have the details.",
    )
