"""Health checks on the driver's current report. Each passes again as soon as that report changes."""

import re
from collections.abc import Callable, Iterator

from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR, SEVERITY_WARNING, Problem
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.nvidia import faults, fields
from gpufleet_accelerators.nvidia.devices import Device, State

_MAX_RETIRED_PAGES = 60


def run(findings: Findings, devices: list[Device]) -> None:
    running = [device for device in devices if device.is_running]
    skipped: dict[str, list[str]] = {device.record.id: [] for device in running}
    for name, (field, find) in _CHECKS.items():
        concerned = [
            device
            for device in running
            if not field or not (device.gpu.lacks(field) or device.record.unified_memory)
        ]
        if not concerned:
            continue
        with findings.check(name, is_complete=all(_can_read(device, field) for device in concerned)):
            for device in concerned:
                if _can_read(device, field):
                    for problem in find(device):
                        findings.report(problem, device.record)
                else:
                    skipped[device.record.id].append(name)
    findings.report_skipped(
        skipped,
        cause="Neither NVML nor nvidia-smi gave the readings.",
        fix="See that `nvidia-smi -q` works for the user that runs gpufleet.",
    )


def _can_read(device: Device, field: str | None) -> bool:
    return device.state is State.RESPONDING and (field is None or device.gpu.text(field) is not None)


def _driver_state(device: Device) -> Iterator[Problem]:
    gpu = device.gpu
    action = "Reset" if gpu.says("requires reset") else gpu.text(fields.RECOVERY_ACTION) or "None"
    if problem := faults.of_recovery_action(device, action):
        yield problem
    if (status := gpu.text(fields.LICENSE) or "").startswith("Unlicensed") and device.record.virtual:
        yield Problem(
            code="vgpu_unlicensed",
            # The first 20 minutes without a license are at full speed.
            severity=SEVERITY_WARNING if "Unrestricted" in status else SEVERITY_ERROR,
            message=f'{device.label} is a vGPU whose license status is "{status}".',
            cause="nvidia-gridd has no license, so the driver throttles CUDA and then stops it.",
            fix="See why with `journalctl -u nvidia-gridd`. Check the token in "
            "/etc/nvidia/ClientConfigToken, and run `sudo systemctl restart nvidia-gridd`.",
        )
    if gpu.text(fields.CONFIDENTIAL_STATE) == "not-ready":
        yield Problem(
            code="confidential_gpu_not_ready",
            severity=SEVERITY_ERROR,
            message=f"{device.label} has confidential computing on and is not-ready, so CUDA cannot start.",
            cause="A confidential GPU takes no work until it has been attested and set ready.",
            fix="Attest it with NVIDIA's verifier, then run `sudo nvidia-smi conf-compute -srs 1`.",
        )
    if gpu.says("Corrupted infoROM"):
        yield Problem(
            code="inforom_corrupted",
            severity=SEVERITY_WARNING,
            message=f"{device.label} has a corrupted infoROM.",
            cause="The flash that holds its settings and its record of memory errors is damaged.",
            fix=f"Power the host off and on. If the warning stays: {faults.REPLACE}",
        )


def _ecc(device: Device) -> Iterator[Problem]:
    if re.fullmatch(r"[1-9][0-9]*", device.gpu.raw[fields.ECC_ERRORS]):
        yield Problem(
            code="ecc_uncorrectable",
            severity=SEVERITY_ERROR,
            message=f"{device.label} has had uncorrectable memory errors since its last reset.",
            cause="A memory cell failed. A reset takes it out of use.",
            fix=faults.reset_fix(device),
        )


def _row_remapping(device: Device) -> Iterator[Problem]:
    if device.gpu.is_set(fields.REMAP_FAILED):
        yield Problem(
            code="row_remap_failed",
            severity=SEVERITY_ERROR,
            message=f"{device.label} could not remap a faulty row of memory.",
            cause="The memory bank has no spare rows left.",
            fix=faults.REPLACE,
        )
    if device.gpu.is_set(fields.REMAP_PENDING):
        yield Problem(
            code="row_remap_pending",
            severity=SEVERITY_WARNING,
            message=f"{device.label} will remap a faulty row of memory at its next reset.",
            cause="A memory cell failed. Work is safe until then.",
            fix=faults.reset_fix(device),
        )


def _retired_pages(device: Device) -> Iterator[Problem]:
    if device.gpu.is_set(fields.RETIREMENT_PENDING):
        yield Problem(
            code="page_retirement_pending",
            severity=SEVERITY_WARNING,
            message=f"{device.label} will retire a faulty page of memory at its next reset.",
            cause="A memory cell failed, and its page is still in use.",
            fix=faults.reset_fix(device),
        )
    counts = map(device.gpu.number, (fields.RETIRED_SINGLE_BIT, fields.RETIRED_DOUBLE_BIT))
    if sum(filter(None, counts)) >= _MAX_RETIRED_PAGES:
        yield Problem(
            code="many_retired_pages",
            severity=SEVERITY_WARNING,
            message=f"{device.label} has retired {_MAX_RETIRED_PAGES} or more pages of memory.",
            cause="Its memory is wearing out, and it can retire only a few more.",
            fix=faults.REPLACE,
        )


# Each check, with the field that it needs.
_CHECKS: dict[str, tuple[str | None, Callable[[Device], Iterator[Problem]]]] = {
    "driver_state": (None, _driver_state),
    "ecc": (fields.ECC_ERRORS, _ecc),
    "row_remapping": (fields.REMAP_FAILED, _row_remapping),
    "retired_pages": (fields.RETIREMENT_PENDING, _retired_pages),
}
