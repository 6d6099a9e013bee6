"""The problems that NVIDIA's GPUs have. Each message starts with the device's label."""

from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR, SEVERITY_INFO, SEVERITY_WARNING, Problem
from gpufleet_accelerators import problems
from gpufleet_accelerators.nvidia import fields
from gpufleet_accelerators.nvidia.devices import Device, State

REPLACE = "Run `sudo nvidia-bug-report.sh`, and send its file to the supplier to have the card replaced."


def reset_fix(device: Device) -> str:
    target = device.record.pci_address or device.record.id
    return f"Stop what runs on it, and run `sudo nvidia-smi --gpu-reset -i {target}`. If that fails, reboot."


def of_state(device: Device) -> Problem | None:
    match device.state:
        case State.PASSED_THROUGH:
            return problems.gpu_passthrough(
                device.label, device.record.pci_address, device.bound_driver or ""
            )
        case State.DRIVERLESS:
            return _driver_missing(device)
        case State.LOST:
            return problems.gpu_lost(
                f"{device.label} does not answer: the driver has no handle for it.",
                "It stopped responding, or could not be started. `sudo dmesg | grep NVRM` says which.",
            )
        case State.HIDDEN:
            return Problem(
                code="gpu_hidden",
                severity=SEVERITY_INFO,
                message=f"{device.label} is kept from gpufleet.",
                cause="A container or cgroup was not given it, or the module's NVreg_ExcludedGpus names it.",
                fix="If that is not meant, start the container with `--gpus all`, or check "
                "`ls -l /dev/nvidia*` and `grep -r Excluded /etc/modprobe.d`.",
            )
    return _no_slices(device) if device.gpu.is_set(fields.MIG_MODE) and not device.gpu.slices else None


def _no_slices(device: Device) -> Problem:
    if device.gpu.slices is None:
        return Problem(
            code="mig_slices_unknown",
            severity=SEVERITY_INFO,
            message=f"{device.label} is in MIG mode, and its slices could not be listed.",
            cause="The user that runs gpufleet may not see them, or the driver did not answer.",
            fix="See that `nvidia-smi -L` lists them for that user.",
        )
    return Problem(
        code="mig_without_slices",
        severity=SEVERITY_WARNING,
        message=f"{device.label} is in MIG mode and has no slices, so nothing can run on it.",
        cause="MIG mode can outlast a reboot, and slices do not.",
        fix="Create slices with `sudo nvidia-smi mig -cgi PROFILE -C`, or leave MIG mode with "
        f"`sudo nvidia-smi -mig 0 -i {device.record.id}`.",
    )


def _driver_missing(device: Device) -> Problem:
    install = "install NVIDIA's driver (on Ubuntu: `sudo ubuntu-drivers install`) and reboot."
    if other := device.bound_driver:
        cause = f"{other} took the card, and CUDA needs NVIDIA's own driver."
        fix = (
            f"Run `echo 'blacklist {other}' | sudo tee /etc/modprobe.d/blacklist-{other}.conf` and "
            f"`sudo update-initramfs -u` (or `sudo dracut -f`). Then {install}"
            if other.replace("_", "").isalnum()
            else f"Unbind that driver. Then {install}"
        )
    else:
        cause = (
            "The driver is not installed, was not built for this kernel, is refused by Secure Boot, "
            "or does not support this card."
        )
        fix = (
            f"Run `sudo modprobe nvidia`, and read `sudo dmesg | grep NVRM`. If there is no module, {install}"
        )
    return problems.driver_missing(device.label, other, cause=cause, fix=fix)


def of_recovery_action(device: Device, action: str) -> Problem | None:
    """`action` is what the driver asks for, such as `Drain and Reset`."""
    if "reset" in action.lower() or "FLR" in action:
        return Problem(
            code="gpu_needs_reset",
            severity=SEVERITY_ERROR,
            message=f"{device.label} needs a reset.",
            cause="It met a fault that the driver cannot clear. The kernel log has the Xid.",
            fix=reset_fix(device),
        )
    if action.lower() == "none":
        return None
    # The driver asks this of every GPU on the host when one of them has failed. No new work can start on
    # them then. A broken IMEX domain stops only work that spans hosts.
    return Problem(
        code="recovery_requested",
        severity=SEVERITY_WARNING if "IMEX" in action else SEVERITY_ERROR,
        message=f'{device.label} is affected by a fault, and the driver asks for "{action}".',
        cause="It, another GPU or a link between GPUs has failed.",
        fix="Let running work finish. If `nvidia-smi -q | grep 'Recovery Action'` still asks for something "
        "then, run `sudo reboot`.",
    )
