"""A project's networks and named volumes."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass

from gpufleet.common.v1.project_pb2 import EngineResource, Project
from gpufleet_docker.engine import Engine, Json
from gpufleet_docker.errors import EngineRefusalError
from gpufleet_rpc.errors import AlreadyExistsError, FailedPreconditionError, NotFoundError
from gpufleet_shim.runtimes.docker import engine_config, labels
from gpufleet_shim.runtimes.docker.host import Host

NETWORK, VOLUME = "network", "volume"


@dataclass(frozen=True)
class Resource:
    kind: str
    name: str
    body: Json

    async def create(self, engine: Engine) -> None:
        await engine.call("POST", f"/{self.kind}s/create", self.body)


async def missing(host: Host, project: Project) -> list[Resource]:
    """Those that are to be made. Raises for one that cannot be used."""
    wanted = [*((NETWORK, each) for each in project.networks), *((VOLUME, each) for each in project.volumes)]
    return [found for kind, each in wanted if (found := await _if_missing(host, project.name, kind, each))]


async def remove(host: Host, project: str, kind: str, *, but: Collection[str] = ()) -> list[str]:
    """Returns the names of those that are still in use, and stay."""
    maker = labels.SHIM if kind == NETWORK else f"{labels.SHIM}={host.shim_id}"
    own = {"label": [maker, f"{labels.PROJECT}={project}"]}
    listed = await host.engine.call("GET", f"/{kind}s", filters=own)
    names = {each["Name"] for each in (listed["Volumes"] if kind == VOLUME else listed) or ()} - set(but)
    for name in sorted(names):
        with contextlib.suppress(EngineRefusalError):
            await host.engine.call("DELETE", f"/{kind}s/{name}")
            names.remove(name)
    return sorted(names)


async def undo(host: Host, kind: str, name: str) -> None:
    with contextlib.suppress(EngineRefusalError):
        found = await host.engine.find(f"/{kind}s/{name}")
        if found and (found["Labels"] or {}).get(labels.SHIM) == host.shim_id:
            await host.engine.call("DELETE", f"/{kind}s/{name}")


async def _if_missing(host: Host, project: str, kind: str, wanted: EngineResource) -> Resource | None:
    name, config = wanted.name, engine_config.plain(wanted.engine_config)
    found, digest = await host.engine.find(f"/{kind}s/{name}"), host.digest(config)
    # The engine also finds a network by the start of its id.
    if not found or found["Name"] != name:
        if wanted.external:
            raise NotFoundError(
                f"This host lacks the external {kind} {name}. Make it there: `docker {kind} create {name}`."
            )
        own = {labels.SHIM: host.shim_id, labels.PROJECT: project, labels.DIGEST: digest}
        body = config | {"Name": name, "Labels": (config.get("Labels") or {}) | own}
        return Resource(kind, name, body | ({"CheckDuplicate": True} if kind == NETWORK else {}))
    written = found["Labels"] or {}
    if not wanted.external and written.get(labels.SHIM) != host.shim_id:
        # Shims that share an engine share a project's network, and the last to leave removes it.
        if kind == NETWORK and labels.SHIM in written and written.get(labels.PROJECT) == project:
            return None
        raise AlreadyExistsError(
            f"This host has a {kind} {name} that this shim did not make. Mark it `external: true` to use it, "
            "or choose another name."
        )
    if (
        not wanted.external
        and written.get(labels.PROJECT) == project
        and written.get(labels.DIGEST) != digest
    ):
        raise FailedPreconditionError(
            f"The settings of the {kind} {name} have changed, and Docker cannot change a {kind}. "
            f"Give it another name, or remove it first with `gpufleet down {project}"
            f"{' --volumes' if kind == VOLUME else ''}`."
        )
    return None
