"""Decides whether a missing or partial answer from the driver is a problem of its own."""

import dataclasses

from gpufleet.common.v1.problem_pb2 import SEVERITY_WARNING, Problem
from gpufleet_accelerators import pci, problems
from gpufleet_accelerators.machine import WSL_FOLDER, Machine
from gpufleet_accelerators.nvidia import failures, nvml, smi_tool
from gpufleet_accelerators.nvidia.devices import Device, State
from gpufleet_accelerators.nvidia.failures import Condition
from gpufleet_accelerators.nvidia.gpu import Answer
from gpufleet_accelerators.nvidia.kernel import Kernel


def of_answer(
    machine: Machine, kernel_facts: Kernel, answer: Answer | None, devices: list[Device]
) -> Problem | None:
    if answer is None:
        return _mismatch_on_disk(machine, kernel_facts) or _tool_missing(machine, devices)
    output = answer.output
    if output.timed_out:
        return problems.probe_failed(output)
    is_leftover = (
        not devices and pci.is_visible(machine) and not machine.exists(f"{WSL_FOLDER}/{smi_tool.TOOL}")
    )
    if answer.is_complete or is_leftover:
        return None
    condition = failures.condition(output)
    if condition is Condition.MISMATCH:
        module = kernel_facts.driver.version if kernel_facts.driver else None
        return failures.mismatch(output.text, module, machine.library_versions(nvml.LIBRARY))
    if not condition and not answer.gpus and (problem := _mismatch_on_disk(machine, kernel_facts)):
        return problem
    if kernel_facts.cards and not any(device.is_running for device in devices):
        # Each card has a problem of its own, and that is why the tool failed.
        return None
    if condition is Condition.DENIED:
        return failures.denied(output, wsl=machine.is_wsl)
    if answer.reached_a_gpu:
        # Its rows hold readings, which would change the message from pass to pass.
        output = dataclasses.replace(output, stdout="")
    return failures.unexplained(output, wsl=machine.is_wsl)


def _mismatch_on_disk(machine: Machine, kernel_facts: Kernel) -> Problem | None:
    """Detects a version mismatch that no tool reported: no installed library matches the loaded module."""
    if kernel_facts.driver is None or not kernel_facts.cards:
        return None
    installed = machine.library_versions(nvml.LIBRARY)
    if not installed or kernel_facts.driver.version in installed:
        return None
    return failures.mismatch("", kernel_facts.driver.version, installed)


def _tool_missing(machine: Machine, devices: list[Device]) -> Problem | None:
    if machine.exists(f"{WSL_FOLDER}/libcuda.so.1"):
        fix = "Reinstall NVIDIA's driver in Windows, and run `wsl --shutdown` there."
        return problems.tool_missing(
            smi_tool.TOOL, "the GPU that Windows shares is unknown", fix, SEVERITY_WARNING
        )
    # Older Jetson releases have no such tool to install.
    if not any(device.state is State.NOT_QUERIED and not device.record.integrated for device in devices):
        return None
    fix = "Install the tools of the driver's branch. On Ubuntu: `sudo apt install nvidia-utils-BRANCH`."
    return problems.tool_missing(
        smi_tool.TOOL, "the GPUs' memory and health are unknown", fix, SEVERITY_WARNING
    )
