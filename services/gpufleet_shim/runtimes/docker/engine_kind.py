"""Tells Podman from Docker, whose API it imitates."""

import re
from dataclasses import dataclass, field

from gpufleet_docker.engine import Json, Version


@dataclass(frozen=True)
class EngineInfo:
    """What the engine can do. It is empty if the engine was not asked."""

    reported: Json = field(default_factory=dict)

    @property
    def is_podman(self) -> bool:
        return bool(podman_version(self.reported))


def podman_version(info: Json) -> Version:
    """From what the engine says of itself. It is empty for Docker."""
    if "BuildahVersion" not in info:
        return ()
    return tuple(map(int, re.findall(r"[0-9]+", info.get("ServerVersion") or "")[:2])) or (0,)


def is_podmans(inspected: Json) -> bool:
    """Podman has this one word for the runtime of every container."""
    return bool(inspected["HostConfig"].get("Runtime") == "oci")
