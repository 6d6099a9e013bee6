"""Whether containers could use a host's accelerators. Files are looked at; no engine is contacted."""

from collections.abc import Iterable, Iterator

from gpufleet.common.v1.accelerator_pb2 import Accelerator, GpuDriver
from gpufleet.common.v1.problem_pb2 import SEVERITY_WARNING, Problem
from gpufleet_accelerators import cdi
from gpufleet_accelerators.machine import Machine

_NVIDIA_TOOLS = ("nvidia-ctk", "nvidia-container-runtime-hook", "nvidia-container-runtime")


def problems(
    machine: Machine, accelerators: Iterable[Accelerator], drivers: Iterable[GpuDriver] = ()
) -> Iterator[Problem]:
    usable = [accelerator for accelerator in accelerators if accelerator.allocatable]
    if usable and not _has_docker(machine):
        yield _missing("Docker", "Install Docker Engine. On Debian and Ubuntu: `sudo apt install docker.io`.")
    has_nvidia = any(accelerator.vendor == "nvidia" for accelerator in usable)
    if has_nvidia:
        yield from cdi.stale(machine, cdi.specs_by_device(machine), drivers)
    if has_nvidia and not _has_nvidia_toolkit(machine):
        yield _missing(
            "The NVIDIA Container Toolkit",
            "Install the package nvidia-container-toolkit from NVIDIA's repository, then run "
            "`sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker`.",
            "nvidia",
        )
    has_gaudi = any(
        accelerator.vendor == "intel" and accelerator.name.lower().startswith("gaudi")
        for accelerator in usable
    )
    if has_gaudi and not machine.has_tool("habana-container-runtime"):
        yield _missing(
            "Gaudi's container runtime",
            "Run `sudo apt install habanalabs-container-runtime`, and add the runtime `habana` to "
            "/etc/docker/daemon.json.",
            "intel",
        )


def _has_docker(machine: Machine) -> bool:
    return bool(
        machine.settings.docker_host
        or any(map(machine.exists, ("run/docker.sock", "var/run/docker.sock")))
        or any(map(machine.has_tool, ("dockerd", "docker")))
    )


def _has_nvidia_toolkit(machine: Machine) -> bool:
    return (
        any(map(machine.has_tool, _NVIDIA_TOOLS))
        or any(machine.names(folder[1:], ".*nvidia.*") for folder in cdi.SPEC_FOLDERS)
        # Docker Desktop brings its own toolkit.
        or machine.exists("mnt/wsl/docker-desktop")
    )


def _missing(what: str, fix: str, vendor: str | None = None) -> Problem:
    return Problem(
        code="container_runtime_missing",
        severity=SEVERITY_WARNING,
        vendor=vendor,
        message=f"{what} was not found, so containers cannot use this host's accelerators.",
        cause="It is not installed. Programs outside containers are not affected.",
        fix=fix,
    )
