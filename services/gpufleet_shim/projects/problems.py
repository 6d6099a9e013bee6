"""Words the problems of the engine and of its containers."""

import re

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.problem_pb2 import SEVERITY_WARNING, Problem
from gpufleet_accelerators.problems import excerpt
from gpufleet_docker.errors import EngineDownError, EngineHungError
from gpufleet_shim.runtimes.containers import ManagedContainer

# What differs from one failed start to the next: times, and the names of ports, endpoints and processes.
_VARYING = re.compile(r"[0-9]{4}-[0-9-]{5}T[0-9:.Z+-]+|\b[0-9a-f]{64}\b|\bveth\w+|(?<=/proc/)[0-9]+")
_MAX_CAUSE = 600


def docker_unreachable(outage: EngineDownError) -> Problem:
    verb = "Restart" if isinstance(outage, EngineHungError) else "Start"
    return Problem(
        code="docker_unreachable",
        severity=SEVERITY_WARNING,
        message="Docker does not answer. Containers are as last seen, and keep their accelerators.",
        cause=str(outage),
        fix=f"{verb} Docker, and see `journalctl -u docker`.",
    )


def misplaced(container: ManagedContainer, stray: Accelerator) -> Problem:
    return Problem(
        code="container_misplaced",
        severity=SEVERITY_WARNING,
        message=f"{container.name} is kept stopped, because it would run on {stray.id}.",
        cause="The device nodes were renumbered, and Docker cannot change a container's devices.",
        fix=f"Deploy the project {container.record.project} again, which recreates the container.",
    )


def restart_failed(container: ManagedContainer, refusal_of_paths: str) -> Problem:
    said = excerpt(_VARYING.sub("*", container.error), _MAX_CAUSE).rstrip(".")
    if refusal_of_paths:
        remedy = "Put its host paths back as they were."
    elif re.search("/dev/nvidia|driver not loaded", container.error):
        remedy = "Load NVIDIA's driver, and make its nodes with `sudo nvidia-modprobe -u -c 0`."
    elif container.uses_cdi:
        remedy = "See that the CDI spec is there and fresh: `sudo nvidia-ctk cdi generate` makes it."
    else:
        remedy = "Provide what Docker misses."
    return Problem(
        code="container_restart_failed",
        severity=SEVERITY_WARNING,
        message=f"{container.name} is down, because Docker could not restart it. The shim keeps trying.",
        cause=refusal_of_paths or f"Docker says: {said}.",
        fix=f"{remedy} Or deploy {container.record.project} again, or remove it with `gpufleet down`.",
    )
