"""Queries NVML in a child process.

Its calls can hang forever, and the driver cannot unload while it is open.
"""

import json
from pathlib import Path
from typing import Any

from gpufleet_accelerators.children import Output
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.nvidia import compute_apps
from gpufleet_accelerators.nvidia.gpu import Activity, Answer, Gpu, Slice

LIBRARY = "libnvidia-ml.so.1"
_SCRIPT = Path(__file__).with_name("nvml_child.py")


def ask(machine: Machine, user: str | None) -> Answer | None:
    """None if the host has no such library."""
    output = machine.run_with_library(LIBRARY, _SCRIPT, user)
    if output is None:
        return None
    reported = _json_line(output, "gpus")
    if not reported:
        return Answer(output)
    gpus = [
        Gpu(gpu["words"], gpu["slices"] and [Slice(**part) for part in gpu["slices"]])
        for gpu in reported["gpus"]
    ]
    return Answer(
        output,
        gpus,
        is_complete=not output.timed_out,
        cuda_version=reported["cuda_version"],
        links={(one, other): link for one, other, link in reported["links"]},
        read_activity=lambda now: _activity(
            output if now is machine else now.run_with_library(LIBRARY, _SCRIPT, user, "--only-use")
        ),
    )


def _activity(output: Output | None) -> Activity:
    if output is None or output.status != 0:
        return Activity()
    return Activity(compute_apps.parse(output.stdout), **_json_line(output, "used_mib"))


def _json_line(output: Output, first_key: str) -> Any:
    """The library may print warnings of its own around the child's lines."""
    line = next((line for line in output.stdout.splitlines() if line.startswith(f'{{"{first_key}"')), "")
    try:
        return json.loads(line)
    except ValueError:
        return {}
