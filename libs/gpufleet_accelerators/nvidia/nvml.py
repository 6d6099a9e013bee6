"""Asks NVML, in a child: its calls can hang for good, and while it is open the driver cannot unload."""

import json
from pathlib import Path

from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.nvidia.gpu import Answer, Gpu, Slice

LIBRARY = "libnvidia-ml.so.1"
_SCRIPT = Path(__file__).with_name("nvml_child.py")


def ask(machine: Machine, user: str | None) -> Answer | None:
    """None if the host has no such library."""
    output = machine.run_with_library(LIBRARY, _SCRIPT, user)
    if output is None:
        return None
    # The library may print warnings of its own around the child's line.
    line = next((line for line in output.stdout.splitlines() if line.startswith('{"gpus"')), "")
    try:
        said = json.loads(line)
    except ValueError:
        return Answer(output)
    gpus = [
        Gpu(gpu["words"], gpu["slices"] and [Slice(**each) for each in gpu["slices"]]) for gpu in said["gpus"]
    ]
    return Answer(
        output,
        gpus,
        is_whole=not output.timed_out,
        cuda_version=said["cuda_version"],
        links={(one, other): link for one, other, link in said["links"]},
        list_processes=lambda: output.stdout if output.status == 0 else "",
    )
