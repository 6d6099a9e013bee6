"""Checks whether heat or power slows a GPU's clocks. Idling and a power cap do too, but are not faults."""

from gpufleet.common.v1.problem_pb2 import SEVERITY_WARNING, Problem
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.nvidia import fields
from gpufleet_accelerators.nvidia.devices import Device
from gpufleet_accelerators.nvidia.gpu import Gpu

# By code: what slows the GPU, the cause and the fix.
_SLOWDOWNS = {
    "power_brake": (
        "the hardware power brake",
        "The host or its power supply has asserted the brake, which cuts the clocks by half or more.",
        "Check the power supplies, their cables and the BMC's log.",
    ),
    "thermal_slowdown": (
        "a thermal slowdown",
        "The GPU or its memory is too hot.",
        "Check its fans, the airflow and the room. `nvidia-smi -q -d TEMPERATURE` shows the limits.",
    ),
    "hardware_slowdown": (
        "a hardware slowdown",
        "It is too hot, or it draws more power than it is given.",
        "Check its cooling and its power cables. `nvidia-smi -q -d PERFORMANCE` shows the reasons.",
    ),
}


def check(findings: Findings, devices: list[Device]) -> None:
    reporting = [device for device in devices if device.gpu.text(fields.HARDWARE_SLOWDOWN)]
    if not reporting:
        return
    with findings.check("slowdown"):
        for device in reporting:
            seen = _seen(device.gpu)
            for code, (what, cause, fix) in _SLOWDOWNS.items():
                message = f"{device.label} is held down by {what}."
                problem = Problem(code=code, severity=SEVERITY_WARNING, message=message, cause=cause, fix=fix)
                findings.report_debounced(code, device.record, problem if seen[code] else None)


def _seen(gpu: Gpu) -> dict[str, bool]:
    is_braked = gpu.is_set(fields.POWER_BRAKE)
    # A laptop's GPU sets the driver's thermal flag while it idles, however cool it is.
    is_hot = gpu.is_set(fields.HARDWARE_THERMAL_SLOWDOWN) or (
        gpu.is_set(fields.SOFTWARE_THERMAL_SLOWDOWN) and not gpu.is_set(fields.IDLE)
    )
    return {
        "power_brake": is_braked,
        "thermal_slowdown": is_hot,
        # The two above set this flag too.
        "hardware_slowdown": gpu.is_set(fields.HARDWARE_SLOWDOWN) and not (is_braked or is_hot),
    }
