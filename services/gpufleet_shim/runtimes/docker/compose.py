"""Finds what Docker Compose made for a project, and remembers the networks and volumes taken over from it.

Docker cannot change a label, so an empty file in the state folder marks each of those.
"""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet_docker.engine import Json
from gpufleet_shim.devices import keys
from gpufleet_shim.runtimes.containers import ManagedContainer, Record
from gpufleet_shim.runtimes.docker import inspecting, labels, reach
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.state.files import word_file

_PROJECT = "com.docker.compose.project"
_SERVICE = "com.docker.compose.service"
_NUMBER = "com.docker.compose.container-number"
_ONE_OFF = "com.docker.compose.oneoff"
_PROJECT_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,127}")


def project_of_container(written: Mapping[str, str]) -> str:
    """Empty unless `docker compose up` made it. An image that Compose built hands on some of the labels."""
    is_replica = re.fullmatch(r"[0-9]{1,9}", written.get(_NUMBER, "")) and written.get(_ONE_OFF) != "True"
    return project_of(written) if is_replica and _SERVICE in written else ""


def project_of(written: Mapping[str, str]) -> str:
    """Empty for what a shim made, whatever other labels it has."""
    name = written.get(_PROJECT, "")
    return name if _PROJECT_NAME.fullmatch(name) and labels.SHIM not in written else ""


def advice(project: str) -> str:
    return (
        f"Docker Compose made it for its project {project}, which an admin can take over with its volumes: "
        "`gpufleet deploy --take-over`."
    )


async def containers(host: Host, project: str, depths: Mapping[str, int]) -> list[ManagedContainer]:
    """Compose's containers of the project, as if they were this shim's. `depths` is by service."""
    found = []
    for entry in await host.engine.containers():
        written = entry.get("Labels") or {}
        if project_of_container(written) == project and (inspected := await host.engine.inspect(entry["Id"])):
            record = Record(
                project=project,
                service=written[_SERVICE],
                replica=int(written[_NUMBER]),
                name=inspecting.listed_name(entry),
                image=inspected["Config"]["Image"],
                shares=[list(map(keys.key_of, _reached(host, inspected)))],
                depth=depths.get(written[_SERVICE], 0),
            )
            found.append(inspecting.managed_container(record, inspected))
    return found


def _reached(host: Host, inspected: Json) -> list[Accelerator]:
    present = host.allocator.accelerators
    if inspected["HostConfig"].get("Privileged"):
        return present
    reached = reach.of_container(reach.settings_of(inspected), present, host.files())
    return [accelerator for accelerator in present if accelerator.id in reached]


def taken_over(host: Host, kind: str) -> set[str]:
    return {path.name for path in _marks(host, kind).glob("*")}


async def take_over(host: Host, kind: str, name: str) -> None:
    await word_file(_marks(host, kind) / name).save(set())
    host.volumes_are_stale = True


def forget(host: Host, kind: str, name: str) -> None:
    if name in taken_over(host, kind):
        with contextlib.suppress(OSError):
            (_marks(host, kind) / name).unlink()


def _marks(host: Host, kind: str) -> Path:
    return host.folder / "taken-over" / kind
