"""The problems that any vendor can have. A vendor's own are declared beside its probe.

A message must hold no time or changing reading, since a changed message counts as a change of the host.
"""

from collections.abc import Sequence

from gpufleet.common.v1.problem_pb2 import (
    SEVERITY_ERROR,
    SEVERITY_INFO,
    SEVERITY_WARNING,
    Problem,
    Severity,
)
from gpufleet_accelerators.children import Output

PROBE_CODES = frozenset({"probe_timeout", "probe_failed", "permission_denied"})
LEAVE_FACTS_UNKNOWN = PROBE_CODES | {"driver_library_mismatch"}


def driver_missing(card: str, bound_driver: str | None, *, cause: str, fix: str) -> Problem:
    bound = f"is bound to {bound_driver}, which cannot compute" if bound_driver else "has no driver"
    return Problem(
        code="driver_missing", severity=SEVERITY_ERROR, message=f"{card} {bound}.", cause=cause, fix=fix
    )


def gpu_passthrough(card: str, address: str, driver: str) -> Problem:
    return Problem(
        code="gpu_passthrough",
        severity=SEVERITY_WARNING,
        message=f"{card} is bound to {driver}, so this host cannot use it.",
        cause="It is set aside for a virtual machine.",
        fix=f"If that is not meant, run `sudo driverctl unset-override {address}`, or take its id out of "
        f"the {driver} options in /etc/modprobe.d and on the kernel command line, and reboot.",
    )


def gpu_lost(message: str, cause: str) -> Problem:
    return Problem(
        code="gpu_lost",
        severity=SEVERITY_ERROR,
        message=message,
        cause=cause,
        fix="Run `sudo reboot`. If it is lost again, power off, and check its seating, cables and cooling.",
    )


def probe_failed(output: Output, reason: str | None = None) -> Problem:
    """A tool hung, failed, or printed what cannot be read. `reason` is a clause after the tool's name."""
    if output.timed_out:
        return probe_timeout(f"{output.tool} {output.failure}.")
    reason = reason or output.failure
    if not reason:
        reason = f"exited with status {output.status}" if output.status else "printed what cannot be read"
    said = f": {excerpt(output.text)}" if output.text else "."
    return Problem(
        code="probe_failed",
        severity=SEVERITY_WARNING,
        message=f"{output.tool} {reason}{said}",
        cause="The tool is broken, does not fit the driver, or has changed its output.",
        fix=f"Run `{output.tool}` by hand. If that works, report a bug with the folder that "
        "`gpufleet capture` makes.",
    )


def probe_timeout(message: str) -> Problem:
    return Problem(
        code="probe_timeout",
        severity=SEVERITY_ERROR,
        message=message,
        cause="The driver is hung, often after a fault on one device.",
        fix="Look for the fault with `sudo dmesg | tail -50`. If the hang lasts, run `sudo reboot`.",
    )


def probe_crashed(error: Exception) -> Problem:
    return Problem(
        code="probe_failed",
        severity=SEVERITY_WARNING,
        message=f"The probe met what it cannot read: {type(error).__name__}: {excerpt(str(error))}",
        cause="This host reports something in a form that gpufleet does not know.",
        fix="Report a bug with the folder that `gpufleet capture` makes.",
    )


def tool_missing(tool: str, unknown: str, fix: str, severity: Severity.ValueType = SEVERITY_INFO) -> Problem:
    return Problem(
        code="tool_missing",
        severity=severity,
        message=f"{tool} was not found, so {unknown}.",
        cause="It is not installed, or it is in an unusual folder that is not on the shim's PATH.",
        fix=fix,
    )


def permission_denied(message: str, fix: str) -> Problem:
    return Problem(
        code="permission_denied",
        severity=SEVERITY_WARNING,
        message=message,
        cause="The user that runs gpufleet may not open the device.",
        fix=fix,
    )


def check_skipped(names: Sequence[str], cause: str, fix: str) -> Problem:
    checks = "health check" if len(names) == 1 else "health checks"
    return Problem(
        code="check_skipped",
        severity=SEVERITY_INFO,
        message=f"The {checks} {', '.join(names)} could not run.",
        cause=cause,
        fix=fix,
    )


def excerpt(text: str, length: int = 200) -> str:
    """The start of a tool's words, on one line."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: 4 * length]).split())
    return line if len(line) <= length else f"{line[: length - 3]}..."
