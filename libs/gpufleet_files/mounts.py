"""Reads the mounts in the body of the Docker Engine's container-create call."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

Config = Mapping[str, Any]


class Bind(NamedTuple):
    """A mount of a path, in either of the engine's forms."""

    source: str
    target: str
    is_read_only: bool
    # A folder is made if nothing is there.
    creates: bool
    # Of the older form, which is a string. None in the newer.
    options: str | None


def binds(config: Config) -> Iterator[Bind]:
    host_config = config.get("HostConfig") or {}
    for bind in host_config.get("Binds") or ():
        if ":" in bind:
            source, target, options = [*bind.split(":", 2), ""][:3]
            yield Bind(source, target, "ro" in options.split(","), True, options)
    for mount in filter(is_bind, host_config.get("Mounts") or ()):
        creates = bool((mount.get("BindOptions") or {}).get("CreateMountpoint"))
        yield Bind(mount["Source"], mount.get("Target") or "", bool(mount.get("ReadOnly")), creates, None)


def is_bind(mount: Config) -> bool:
    return mount.get("Type") == "bind" and "Source" in mount


def covered(config: Config, bind: Bind) -> set[str]:
    """The ways down from a bind to the container's other mounts, which hide what it has there."""
    host_config, top = config.get("HostConfig") or {}, posixpath.normpath(bind.target).rstrip("/") + "/"
    targets = [
        *([one, *one.split(":")[1:2]][-1] for one in host_config.get("Binds") or ()),
        *(mount.get("Target") or "" for mount in host_config.get("Mounts") or ()),
        *(config.get("Volumes") or ()),
        *(host_config.get("Tmpfs") or ()),
    ]
    return {path.removeprefix(top) for path in map(posixpath.normpath, targets) if path.startswith(top)}


def hidden(configs: Iterable[Config]) -> dict[str, set[str]]:
    """For each bound path, the ways down to what none of these containers can see of it."""
    found: dict[str, set[str]] = {}
    for config in configs:
        for bind in binds(config):
            ways = covered(config, bind)
            found[bind.source] = found.get(bind.source, ways) & ways
    return found


def is_under(way: str, others: Iterable[str]) -> bool:
    """Whether it is one of the other ways, or leads through one."""
    return any(f"{way}/".startswith(f"{other}/") for other in others)
