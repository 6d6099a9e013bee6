"""Refuses the settings that would lead a container to accelerators that are not its own."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet_accelerators.files import Files
from gpufleet_docker.engine import Json
from gpufleet_rpc.errors import FailedPreconditionError, quoted
from gpufleet_shim.runtimes.docker import access, reach

# NVIDIA's toolkit can be set to take a mount beneath this folder as a request.
_REQUEST_FOLDER = "/run/nvidia-container-devices"


def check(
    service: str, host_config: Json, own: list[Accelerator], present: list[Accelerator], files: Files
) -> None:
    exempt = {name for accelerator in own for name in (accelerator.id, accelerator.parent_id)}
    # An integrated GPU that is never handed out is free for all, as for transcoding.
    exempt |= {
        accelerator.id for accelerator in present if accelerator.integrated and not accelerator.allocatable
    }
    # Nor does `all` include these, and `privileged` must work with it.
    exempt |= {
        accelerator.id for accelerator in present if accelerator.unsupported or accelerator.display_only
    }
    for setting, reached in _ways(host_config, present, files):
        if others := [accelerator.id for accelerator in reached if accelerator.id not in exempt]:
            raise FailedPreconditionError(
                f"In {service}, {setting} would reach an accelerator that is not its own ({others[0]}). "
                "Leave it out, or give the service all of this host's accelerators."
            )


def _ways(
    host_config: Json, present: list[Accelerator], files: Files
) -> Iterator[tuple[str, list[Accelerator]]]:
    if host_config.get("Privileged"):
        yield "`privileged`", present
    for device in host_config.get("Devices") or ():
        yield f"the device {quoted(device.get('PathOnHost', ''))}", reach.of_device(device, present, files)
    for request in host_config.get("DeviceRequests") or ():
        name = ",".join(request.get("DeviceIDs") or [request.get("Driver") or "gpu"])
        yield f"the device request {quoted(name)}", list(reach.of_request(request, present))
    for rule in host_config.get("DeviceCgroupRules") or ():
        yield (
            f"the device cgroup rule {quoted(rule)}",
            [accelerator for accelerator in present if _opens(rule, accelerator, files)],
        )
    for target in access.mount_targets(host_config):
        if target.removeprefix("/var").startswith(_REQUEST_FOLDER):
            yield (
                f"the mount at {quoted(target)}",
                [accelerator for accelerator in present if accelerator.vendor == "nvidia"],
            )


def _opens(rule: str, accelerator: Accelerator, files: Files) -> bool:
    kind, _, rest = rule.partition(" ")
    numbers = rest.partition(" ")[0]
    matching = {"*:*"}
    for node in (*accelerator.device_nodes, reach.WSL_NODE):
        with contextlib.suppress(OSError):
            device = Path(files.locate(node)).stat().st_rdev
            major, minor = os.major(device), os.minor(device)
            matching |= {f"{major}:*", f"{major}:{minor}", f"*:{minor}"}
    return kind == "a" or (kind == "c" and numbers in matching)
