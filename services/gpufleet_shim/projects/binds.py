"""Decides which of the caller's paths a project binds in place, and which are sent to this host."""

import dataclasses
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gpufleet.common.v1.project_pb2 import LocalBind, Project, Service
from gpufleet_shim.projects.plan import Part
from gpufleet_shim.runtimes.containers import ManagedContainer
from gpufleet_shim.runtimes.docker import bind_mounts, confinement
from gpufleet_shim.runtimes.docker.bind_mounts import Kept
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.docker.host_paths import HostPathError

# In `Record.binds`, the place of one that is sent.
_SENT = ""


@dataclass
class Places:
    """Where a project's local binds are on this host."""

    # Its `local_binds` are only those that are sent.
    project: Project
    # `Record.binds`, by service.
    by_service: dict[str, dict[str, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


async def decide(
    host: Host, part: Part, own: list[ManagedContainer], of_compose: list[ManagedContainer]
) -> Places:
    if not any(service.replicas and service.local_binds for service in part.project.services):
        return Places(part.project)
    chooser, places = _Chooser(host, part), Places(Project())
    known = _known(host, part, own, of_compose)
    # After `deploy SERVICE` from another folder, services have different paths for one name.
    recorded = {container.record.service: container.record.binds or {} for container in own}
    places.project.CopyFrom(part.project)
    for service in (one for one in places.project.services if one.replicas):
        had = known | recorded.get(service.name, {})
        chosen = {bind.name: await chooser.place(bind, had.get(bind.name)) for bind in service.local_binds}
        places.by_service[service.name] = chosen
        _bind_in_place(service, chosen)
    places.notes = list(dict.fromkeys(chooser.notes))
    return places


class _Chooser:
    def __init__(self, host: Host, part: Part) -> None:
        self._host, self._part = host, part
        self._refusals: dict[str, str] = {}
        self.notes: list[str] = []

    async def place(self, bind: LocalBind, had: str | None) -> str:
        part = self._part
        if had == _SENT or (had is None and not part.is_origin):
            return _SENT
        if had and not part.is_origin:
            self.notes.append(
                f"{bind.name} stays bound to {had} on its host, and your files are not sent. To change that, "
                f"run `gpufleet down {part.project.name}` first."
            )
            return had
        if had == bind.source:
            return bind.source
        if had:
            self.notes.append(f"{bind.name} is no longer bound to {had}. The files there stay.")
        if bind.source not in self._refusals:
            self._refusals[bind.source] = await _refusal(self._host, part, bind)
        if refusal := self._refusals[bind.source]:
            self.notes.append(f"{bind.name} is copied, and not bound in place. {refusal}")
        return _SENT if refusal else bind.source


def _known(
    host: Host, part: Part, own: list[ManagedContainer], of_compose: list[ManagedContainer]
) -> dict[str, str]:
    """The places that binds have had so far, by name."""
    whose = part.project.name, part.requester.user.name
    known = {name: _SENT for project, user, name in host.binds.kept() if (project, user) == whose}
    for container in own:
        # Release 0.1.0 kept no names. On the caller's own machine, it always took the caller's path.
        if container.record.binds is None and not part.is_origin:
            known |= {name: path for name, path in _at_same_target(part, container) if _could_be(name, path)}
    for container in of_compose:
        known |= _at_same_target(part, container)
    for container in own:
        known |= container.record.binds or {}
    return known


def _at_same_target(part: Part, container: ManagedContainer) -> Iterator[tuple[str, str]]:
    """For each local bind of its service, the name and the path that the container has there now."""
    unpinned = {
        _plain(path["target"]): path["source"] for path in container.record.host_paths.get("paths", ())
    }
    bound = container.binds | unpinned
    for service in (one for one in part.project.services if one.name == container.record.service):
        names = {bind.source: bind.name for bind in service.local_binds}
        for mount in bind_mounts.binds_of(service):
            if path := bound.get(_plain(mount.target)):
                yield names[mount.source], path


def _plain(path: str) -> str:
    return posixpath.normpath(path)


def _could_be(name: str, path: str) -> bool:
    """Whether a name such as `./data` leads to the path from some folder."""
    return f"{_plain(path)}/".endswith(re.sub(r"^((~|\.\.?)/)+", "/", f"{name}/"))


async def _refusal(host: Host, part: Part, bind: LocalBind) -> str:
    """Why the user may not bind it in place. Empty if they may."""
    if user := part.user:
        paths = (path for service in part.project.services for path in confinement.paths_of(service))
        # Where it is mounted makes no difference.
        distinct = {dataclasses.replace(path, target="/") for path in paths if path.source == bind.source}
        try:
            await host.paths.check(user, list(distinct))
        except HostPathError as error:
            return str(error)
    return ""


def _bind_in_place(service: Service, places: Mapping[str, str]) -> None:
    binds = list(service.local_binds)
    if any(places[bind.name] not in (_SENT, bind.source) for bind in binds):
        bind_mounts.redirect(
            service, {bind.source: Kept(places[bind.name] or bind.source, {}) for bind in binds}
        )
    del service.local_binds[:]
    service.local_binds.extend(bind for bind in binds if places[bind.name] == _SENT)
