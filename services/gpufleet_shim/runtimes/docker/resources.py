"""Creates, lists and removes a project's networks and named volumes."""

import contextlib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from gpufleet.common.v1.project_pb2 import EngineResource, Project
from gpufleet.common.v1.user_pb2 import User
from gpufleet_docker import user_settings
from gpufleet_docker.allow_list import Setting
from gpufleet_docker.engine import Json
from gpufleet_docker.errors import EngineRefusalError
from gpufleet_rpc.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    quoted,
)
from gpufleet_shim.runtimes.docker import compose, ended_containers, engine_config, labels
from gpufleet_shim.runtimes.docker.host import Host

NETWORK, VOLUME = "network", "volume"


@dataclass(frozen=True)
class Resource:
    """A network or a volume that is yet to be made."""

    kind: str
    name: str
    body: Json

    async def create(self, host: Host) -> None:
        with _changing(host, self.kind):
            await host.engine.call("POST", f"/{self.kind}s/create", self.body)


async def missing(
    host: Host, project: Project, user: User | None, taken_over: Collection[list[str]] = ()
) -> list[Resource]:
    """Those that are to be made. Raises for one that cannot be used, unless it is to be `taken_over`."""
    wanted = [(kind, resource) for kind, resource in _of(project) if [kind, resource.name] not in taken_over]
    unlisted = await _check_for_user(host, project, user) if user else []
    own = {labels.USER: user.name} if user else {}
    lacking = [await _if_missing(host, project.name, kind, resource, own) for kind, resource in wanted]
    return [*filter(None, lacking), *unlisted]


async def of_compose(host: Host, project: Project) -> list[list[str]]:
    """The kind and name of those that Docker Compose made for a project of this name, and still has."""
    made = {kind: await listed(host, kind) for kind in (NETWORK, VOLUME)}
    return [
        [kind, one.name]
        for kind, one in _of(project)
        if not one.external and compose.project_of(made[kind].get(one.name, {})) == project.name
    ]


def _of(project: Project) -> list[tuple[str, EngineResource]]:
    return [*((NETWORK, one) for one in project.networks), *((VOLUME, one) for one in project.volumes)]


def check_may_use(kind: str, found: Json, user: User) -> None:
    name, maker = found["Name"], (found["Labels"] or {}).get(labels.USER)
    if maker != user.name and not user_settings.is_granted(setting := Setting(kind, name), user):
        raise PermissionDeniedError(
            f"The {kind} {name} belongs to {maker or 'an admin'}. Choose another name. "
            f"{user_settings.how_to_grant([setting], user)}"
        )


async def listed(host: Host, kind: str) -> dict[str, dict[str, str]]:
    """Returns the labels of each one, by its name. One that was taken over has those of this shim's own."""
    taken_over = compose.taken_over(host, kind)
    answer = await host.engine.call("GET", f"/{kind}s")
    found = answer.get("Volumes") if kind == VOLUME else answer
    by_name = {resource["Name"]: resource["Labels"] or {} for resource in found or ()}
    for name in taken_over:
        if project := compose.project_of(by_name.get(name, {})):
            by_name[name] = {labels.SHIM: host.shim_ids.current, labels.PROJECT: project}
        else:
            compose.forget(host, kind, name)
    return by_name


async def labelled(host: Host, kind: str, project: str) -> dict[str, dict[str, str]]:
    """Those of them that some shim has for the project."""
    return {
        name: written
        for name, written in (await listed(host, kind)).items()
        if labels.SHIM in written and written.get(labels.PROJECT) == project
    }


async def remove(host: Host, project: str, kind: str, *, but: Collection[str] = ()) -> list[str]:
    """Removes a project's networks or volumes, and returns the names of those that are in use and stay."""
    in_use = []
    for name, written in sorted((await labelled(host, kind, project)).items()):
        if name not in but and (kind == NETWORK or written[labels.SHIM] in host.shim_ids):
            try:
                if kind == VOLUME:
                    await ended_containers.release(host, name)
                await delete(host, kind, name)
            except EngineRefusalError:
                in_use.append(name)
    return in_use


async def undo(host: Host, kind: str, name: str) -> None:
    with contextlib.suppress(EngineRefusalError):
        found = await host.engine.find(f"/{kind}s/{name}")
        if found and (found["Labels"] or {}).get(labels.SHIM) in host.shim_ids:
            await delete(host, kind, name)


async def delete(host: Host, kind: str, name: str) -> None:
    with _changing(host, kind):
        await host.engine.call("DELETE", f"/{kind}s/{name}")
        compose.forget(host, kind, name)


@contextlib.contextmanager
def _changing(host: Host, kind: str) -> Iterator[None]:
    """Has the next survey list the volumes, as the engine's event may arrive after it."""
    try:
        yield
    finally:
        host.volumes_are_stale |= kind == VOLUME


async def _check_for_user(host: Host, project: Project, user: User) -> list[Resource]:
    """Refuses what is not theirs. Returns the volumes that Docker would make unasked, with no user."""
    declared = {(NETWORK, one.name) for one in project.networks} | {
        (VOLUME, one.name) for one in project.volumes
    }
    used = set(declared)
    for config in map(engine_config.config_of, project.services):
        used |= {(NETWORK, name) for name in engine_config.networks(config)}
        used |= {(VOLUME, name) for name in engine_config.named_volumes(config["HostConfig"])}
    unlisted = []
    for kind, name in sorted(used - {(NETWORK, name) for name in engine_config.BUILT_IN_NETWORKS}):
        # The engine would take such a name for the id of another's network or anonymous volume.
        if not re.fullmatch(r"(?![0-9a-f]{64}$)[a-zA-Z0-9][a-zA-Z0-9_.-]*", name):
            raise InvalidArgumentError(f"{quoted(name)} is no name for a user's {kind}.")
        found = await host.engine.find(f"/{kind}s/{name}")
        if found and found["Name"] == name:
            check_may_use(kind, found, user)
        elif kind == NETWORK and (kind, name) not in declared:
            raise NotFoundError(f"This host has no network named {name}.")
        elif (kind, name) not in declared:
            # As a project's, it is reported, and `down --volumes` deletes it.
            own = {labels.SHIM: host.shim_ids.current, labels.PROJECT: project.name, labels.USER: user.name}
            unlisted.append(Resource(kind, name, {"Name": name, "Labels": own}))
    return unlisted


async def _if_missing(
    host: Host, project: str, kind: str, wanted: EngineResource, of_user: dict[str, str]
) -> Resource | None:
    name, config = wanted.name, engine_config.plain(wanted.engine_config)
    found, digest = await host.engine.find(f"/{kind}s/{name}"), host.digest(config)
    # The engine also finds a network by the start of its id.
    if not found or found["Name"] != name:
        if wanted.external:
            raise NotFoundError(
                f"This host lacks the external {kind} {name}. Make it there: `docker {kind} create {name}`."
            )
        own = {labels.SHIM: host.shim_ids.current, labels.PROJECT: project, labels.DIGEST: digest}
        body = config | {"Name": name, "Labels": (config.get("Labels") or {}) | own | of_user}
        return Resource(kind, name, body | ({"CheckDuplicate": True} if kind == NETWORK else {}))
    written = found["Labels"] or {}
    if not wanted.external and written.get(labels.SHIM) not in host.shim_ids:
        if compose.project_of(written) and name in compose.taken_over(host, kind):
            return None
        if compose.project_of(written) == project:
            raise AlreadyExistsError(f"This host has a {kind} {name}. {compose.advice(project)}")
        # Shims that share an engine share a project's network, and the last to leave removes it.
        if kind == NETWORK and labels.SHIM in written and written.get(labels.PROJECT) == project:
            return None
        if written.get(labels.PROJECT) == project and host.shim_ids.can_adopt(written.get(labels.SHIM, "")):
            raise AlreadyExistsError(
                f"This host has a {kind} {name} that was made under another shim id. If that was this "
                f"shim's, run `gpufleet host adopt HOST --project {project}`. Otherwise mark it "
                "`external: true`, or choose another name."
            )
        raise AlreadyExistsError(
            f"This host has a {kind} {name} that this shim did not make. Mark it `external: true` to use it, "
            "or choose another name."
        )
    # The digest of an adopted one may be from a salt that is lost.
    if (
        not wanted.external
        and written.get(labels.SHIM) == host.shim_ids.current
        and written.get(labels.PROJECT) == project
        and written.get(labels.DIGEST, digest) != digest
    ):
        raise FailedPreconditionError(
            f"The settings of the {kind} {name} have changed, and Docker cannot change a {kind}. "
            f"Give it another name, or remove it first with `gpufleet down {project}"
            f"{' --volumes' if kind == VOLUME else ''}`."
        )
    return None
