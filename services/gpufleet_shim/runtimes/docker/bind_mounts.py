"""Points a service's mounts at this host's copies of the caller's paths."""

import posixpath
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpufleet.common.v1.project_pb2 import Service
from gpufleet_docker.engine import Json
from gpufleet_shim.runtimes.docker import engine_config


class Bind(NamedTuple):
    """A mount of a path, in either of the engine's forms."""

    source: str
    target: str
    is_read_only: bool
    # A folder is made if nothing is there.
    creates: bool
    # Of the older form, which is a string. None in the newer.
    options: str | None


class Kept(NamedTuple):
    """A copy as the engine sees it."""

    path: str
    # The paths of the copies that lie within it, by the way down to each.
    inner: Mapping[str, str]


def binds_of(service: Service) -> Iterator[Bind]:
    """Those of the caller's paths."""
    sources = {bind.source for bind in service.local_binds}
    return (bind for bind in _binds(engine_config.config_of(service)["HostConfig"]) if bind.source in sources)


def redirect(service: Service, by_source: Mapping[str, Kept]) -> None:
    """A copy that lies within another is a mount of its own, so that no container can swap it for a link."""
    config, own = engine_config.config_of(service), list(binds_of(service))
    host_config, paths = config["HostConfig"], {bind.source: by_source[bind.source].path for bind in own}
    binds: list[str] = [_redirected(bind, paths) for bind in host_config.get("Binds") or ()]
    mounts: list[Json] = [
        mount | {"Source": paths[mount["Source"]]} if _is_bind(mount) and mount["Source"] in paths else mount
        for mount in host_config.get("Mounts") or ()
    ]
    targets = [
        *([bind, *bind.split(":")[1:2]][-1] for bind in binds),
        *(mount.get("Target") or "" for mount in mounts),
        *(config.get("Volumes") or ()),
        *(host_config.get("Tmpfs") or ()),
    ]
    for bind in own:
        for way, path in sorted(by_source[bind.source].inner.items()):
            target = posixpath.join(top := posixpath.normpath(bind.target), way)
            if any(_holds(top, other) and _holds(other, f"{target}/.") for other in targets):
                continue
            if bind.options is None or ":" in way:
                mounts.append(
                    {"Type": "bind", "Source": path, "Target": target, "ReadOnly": bind.is_read_only}
                )
            else:
                binds.append(f"{path}:{target}:{bind.options or 'rw'}")
    changed = {key: value for key, value in (("Binds", binds), ("Mounts", mounts)) if value}
    service.engine_config.update({"HostConfig": host_config | changed})


def _holds(folder: str, path: str) -> bool:
    return path.rstrip("/").startswith(folder.rstrip("/") + "/")


def _redirected(bind: str, paths: Mapping[str, str]) -> str:
    source, colon, rest = bind.partition(":")
    return f"{paths.get(source, source)}:{rest}" if colon else bind


def _is_bind(mount: Json) -> bool:
    return mount.get("Type") == "bind" and "Source" in mount


def _binds(host_config: Json) -> Iterator[Bind]:
    for bind in host_config.get("Binds") or ():
        if ":" in bind:
            source, target, options = [*bind.split(":", 2), ""][:3]
            yield Bind(source, target, "ro" in options.split(","), True, options)
    for mount in filter(_is_bind, host_config.get("Mounts") or ()):
        creates = bool((mount.get("BindOptions") or {}).get("CreateMountpoint"))
        yield Bind(mount["Source"], mount.get("Target") or "", bool(mount.get("ReadOnly")), creates, None)
