"""Points a service's mounts at this host's copies of the caller's paths."""

import posixpath
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpufleet.common.v1.project_pb2 import Service
from gpufleet_docker.engine import Json
from gpufleet_files import mounts
from gpufleet_shim.runtimes.docker import engine_config


class Kept(NamedTuple):
    """A copy as the engine sees it."""

    path: str
    # The paths of the copies that lie within it, by the way down to each.
    inner: Mapping[str, str]


def binds_of(service: Service) -> Iterator[mounts.Bind]:
    """Those of the caller's paths."""
    sources = {bind.source for bind in service.local_binds}
    return (bind for bind in mounts.binds(engine_config.config_of(service)) if bind.source in sources)


def redirect(service: Service, by_source: Mapping[str, Kept]) -> None:
    """A copy that lies within another is a mount of its own, so that no container can swap it for a link."""
    config, own = engine_config.config_of(service), list(binds_of(service))
    host_config, paths = config["HostConfig"], {bind.source: by_source[bind.source].path for bind in own}
    older: list[str] = [_redirected(bind, paths) for bind in host_config.get("Binds") or ()]
    newer: list[Json] = [
        one | {"Source": paths[one["Source"]]} if mounts.is_bind(one) and one["Source"] in paths else one
        for one in host_config.get("Mounts") or ()
    ]
    for bind in own:
        covered = mounts.covered(config, bind)
        for way, path in sorted(by_source[bind.source].inner.items()):
            if mounts.is_under(way, covered):
                continue
            target = posixpath.join(posixpath.normpath(bind.target), way)
            if bind.options is None or ":" in way:
                newer.append(
                    {"Type": "bind", "Source": path, "Target": target, "ReadOnly": bind.is_read_only}
                )
            else:
                older.append(f"{path}:{target}:{bind.options or 'rw'}")
    changed = {key: value for key, value in (("Binds", older), ("Mounts", newer)) if value}
    service.engine_config.update({"HostConfig": host_config | changed})


def _redirected(bind: str, paths: Mapping[str, str]) -> str:
    source, colon, rest = bind.partition(":")
    return f"{paths.get(source, source)}:{rest}" if colon else bind
