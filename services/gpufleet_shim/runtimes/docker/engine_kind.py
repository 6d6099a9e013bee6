"""Tells Podman from Docker, whose API it imitates."""

import re

from gpufleet_docker.engine import Json, Version


def podman_version(info: Json) -> Version:
    """From what the engine says of itself. It is empty for Docker."""
    if "BuildahVersion" not in info:
        return ()
    return tuple(map(int, re.findall(r"[0-9]+", info.get("ServerVersion") or "")[:2])) or (0,)


def is_podmans(inspected: Json) -> bool:
    """Podman has this one word for the runtime of every container."""
    return bool(inspected["HostConfig"].get("Runtime") == "oci")
