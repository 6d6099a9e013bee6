"""Loads Compose files into a `Project`."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpufleet.common.v1.project_pb2 import Project, Service
from gpufleet_compose import discovery, documents, resources
from gpufleet_compose.context import Context
from gpufleet_compose.dependencies import refuse_circles
from gpufleet_compose.services import ServiceReader
from gpufleet_compose.values import Fields, entries, fields, key_place, named_entries, texts
from gpufleet_documents import Node, suggestion
from gpufleet_rpc.errors import FailedPreconditionError

MAX_SERVICES = 200
MAX_CONTAINERS = 2000
# Half of what one gRPC message may hold.
# A server takes a request of 1 MiB, which also holds the registry logins.
MAX_PROJECT_BYTES = 1_000_000
_TOO_LARGE = f"A project may have {MAX_CONTAINERS:,} containers and {MAX_PROJECT_BYTES:,} bytes. Split it."
_KEYS = ("name", "services", "networks", "volumes", "secrets", "configs", "version")
_REFUSED = {
    "include": "Name each file with -f, or use `extends`.",
    "models": "Run the model's server as a service, with `image`.",
}


@dataclass(frozen=True)
class Loaded:
    """A loaded project, with the warnings about its files."""

    project: Project
    warnings: list[str]


def load(
    files: Sequence[Path] = (),
    *,
    project_name: str | None = None,
    profiles: Sequence[str] = (),
    env_files: Sequence[Path] = (),
    environment: Mapping[str, str] | None = None,
) -> Loaded:
    """With no files it reads the working folder's. The project has no registry credentials yet."""
    context = discovery.open_context(files, env_files, os.environ if environment is None else environment)
    if len(context.files) > documents.MAX_FILES:
        raise FailedPreconditionError(f"A project may have at most {documents.MAX_FILES} files.")
    parsed = [document for path in context.files for document in documents.parse(path)]
    name = discovery.project_name(project_name, parsed, context)
    context.variables = {**context.variables, "COMPOSE_PROJECT_NAME": name}
    chosen = profiles or discovery.listed(context.variables, "COMPOSE_PROFILES")
    project = _project(name, documents.combined(parsed, context), chosen, context)
    return Loaded(project, list(context.warnings))


def _project(name: str, document: Node, profiles: Collection[str], context: Context) -> Project:
    top_level = fields(document, _KEYS, _REFUSED)
    for key, node in entries(document).items():
        # As a map, it is the usual home of an anchor.
        if key in ("x-gpu", "x-machines") and not isinstance(node.value, dict):
            context.warn(key_place(node), f"`{key}` does nothing at the top level. It is a key of a service.")
    nodes = named_entries(top_level.get("services"))
    if not 0 < len(nodes) <= MAX_SERVICES:
        raise document.place.error(f"A project needs from 1 to {MAX_SERVICES} services, under `services`.")
    enabled = _enabled(nodes, profiles, top_level["services"], context)
    networks = resources.networks(top_level.get("networks"), name)
    volumes = resources.volumes(top_level.get("volumes"), name, context)
    services = _services(enabled, ServiceReader(context, top_level, enabled, networks, volumes))
    refuse_circles(services, nodes)
    project = Project(
        name=name,
        services=services,
        networks=networks.used.values(),
        volumes=volumes.used.values(),
        disabled_services=[key for key in nodes if key not in enabled],
    )
    if project.ByteSize() > MAX_PROJECT_BYTES:
        raise document.place.error(_TOO_LARGE)
    return project


def _enabled(nodes: Fields, chosen: Collection[str], section: Node, context: Context) -> Fields:
    profiles = {name: texts(entries(node).get("profiles")) for name, node in nodes.items()}
    known = {profile for wanted_by in profiles.values() for profile in wanted_by}
    for unknown in sorted(set(chosen) - known - {"*"}):
        context.warn(
            key_place(section), f"A chosen profile has no service. {suggestion(unknown, known)}".strip()
        )
    active = known if "*" in chosen else set(chosen)
    enabled = {name: node for name, node in nodes.items() if not profiles[name] or active & {*profiles[name]}}
    if not enabled:
        raise key_place(section).error("Every service is in a profile that is not chosen. Pass --profile.")
    return enabled


def _services(nodes: Fields, reader: ServiceReader) -> list[Service]:
    services: list[Service] = []
    size = containers = 0
    for name, node in nodes.items():
        service = reader.read(name, node)
        size, containers = size + service.ByteSize(), containers + len(service.replicas)
        if size > MAX_PROJECT_BYTES or containers > MAX_CONTAINERS:
            raise key_place(node).error(_TOO_LARGE)
        for other in services:
            if service.container_name and service.container_name == other.container_name:
                raise key_place(node).error(f"{name} and {other.name} have one `container_name`. Change one.")
        services.append(service)
    return services
