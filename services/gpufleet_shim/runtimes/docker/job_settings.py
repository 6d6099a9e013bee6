"""Turns the container of a job into a service that can be deployed, and reads why it failed to start."""

import math
import os
import re
from collections.abc import Mapping

from gpufleet.common.v1.project_pb2 import Service
from gpufleet_shim.runtimes.docker import engine_config

# Docker's own log is read only for what was printed while the shim was away.
_LOG = {"Type": "local", "Config": {"max-size": "32m", "max-file": "2", "compress": "false"}}
# What that log is sure to hold from its start, even in lines of one byte.
SURELY_LOGGED_BYTES = 2**18
_NOT_EXECUTABLE, NOT_FOUND = 126, 127
_FEWEST_CPUS = 0.01
# The runtime's words for a program that it cannot run, which go on to quote it.
_CANNOT_EXECUTE = re.compile(r'exec: \\*"|exec user process caused')
_IS_MISSING = re.compile(r"(?i)not found|no such file")
_PORT_IN_USE = re.compile(r"port is already allocated|all ports are allocated|address already in use")
_PORT = re.compile(r"[\d\]]:(\d+)\b")
_RUN_OUT = re.compile(r"(?i)no space left on device|disk quota exceeded|address pool")


def apply(service: Service, variables: Mapping[str, str], grace: float, cpus: float, memory_mib: int) -> None:
    """A limit of 0 is none."""
    config = engine_config.config_of(service)
    kept = [entry for entry in config.get("Env") or () if entry.partition("=")[0] not in variables]
    config["Env"] = [*kept, *(f"{name}={value}" for name, value in sorted(variables.items()))]
    config["StopTimeout"] = math.ceil(grace)
    # As the first process, a program would get no SIGTERM unless it handles that.
    host_config = config["HostConfig"] = {"Init": True} | config["HostConfig"]
    host_config |= {"AutoRemove": False, "LogConfig": _LOG}
    if cpus:
        # Docker refuses more than the machine has, and a quota beside this.
        nano_cpus = round(min(max(cpus, _FEWEST_CPUS), os.cpu_count() or cpus) * 1e9)
        host_config |= {"NanoCpus": nano_cpus, "CpuPeriod": 0, "CpuQuota": 0}
    if memory_mib:
        host_config |= dict.fromkeys(("Memory", "MemorySwap"), memory_mib * 2**20)
    service.engine_config.Clear()
    service.engine_config.update(config)


def passing_cause(refusal: str) -> str:
    """What a job is to wait for, if its start has failed on something that other work may give back."""
    if _PORT_IN_USE.search(refusal):
        port = _PORT.search(refusal)
        return f"The port {port[1]} is in use." if port else "A port that it publishes is in use."
    return refusal if _RUN_OUT.search(refusal) else ""


def exit_code_of(refusal: str) -> int | None:
    """What a shell would exit with, if a start has failed because the program cannot be run."""
    if found := _CANNOT_EXECUTE.search(refusal):
        return NOT_FOUND if _IS_MISSING.search(refusal, found.end()) else _NOT_EXECUTABLE
    return None
