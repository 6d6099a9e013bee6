"""Loads Compose files into a `Project`."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpufleet.common.v1.project_pb2 import Project, Service
from gpufleet_compose import discovery, documents, resources, selection
from gpufleet_compose.context import Context
from gpufleet_compose.dependencies import refuse_circles
from gpufleet_compose.limits import MAX_REPLICAS
from gpufleet_compose.links import add_links
from gpufleet_compose.services import EXTENSIONS, ServiceReader
from gpufleet_compose.values import Fields, entries, fields, key_place, named_entries
from gpufleet_documents import Node
from gpufleet_rpc.errors import FailedPreconditionError

MAX_SERVICES = 200
MAX_CONTAINERS = 2000
# Half of what one gRPC message may hold.
# A server takes a request of 1 MiB, which also holds the registry logins.
MAX_PROJECT_BYTES = 1_000_000
_TOO_LARGE = f"A project may have {MAX_CONTAINERS:,} containers and {MAX_PROJECT_BYTES:,} bytes. Split it."


@dataclass(frozen=True)
class Loaded:
    """A loaded project, with the warnings about its files."""

    project: Project
    warnings: list[str]


@dataclass(frozen=True)
class Outline:
    """A project's name, and the names of its services in every profile."""

    name: str
    services: list[str]


def load(
    files: Sequence[Path] = (),
    *,
    project_name: str | None = None,
    profiles: Sequence[str] = (),
    env_files: Sequence[Path] = (),
    environment: Mapping[str, str] | None = None,
    portable: bool = False,
    services: Sequence[str] = (),
    scale: Mapping[str, int] | None = None,
) -> Loaded:
    """With no files it reads the working folder's. The project has no registry credentials or uploads yet.

    With `portable`, the paths of this machine become `local_binds`, which another host can be sent.
    With `services`, only those and their dependencies are enabled. `scale` replaces numbers of replicas.
    """
    context = _open(files, env_files, environment)
    if not context.files:
        raise FailedPreconditionError("There is no compose.yaml in this folder. Name a file with -f.")
    name, document = _read(project_name, context)
    top_level = _top_level(document, context)
    enabled = selection.enabled(top_level["services"], profiles, services, context)
    _check_scale(scale or {}, entries(top_level["services"]), enabled)
    networks = resources.networks(top_level.get("networks"), name)
    volumes = resources.volumes(top_level.get("volumes"), name, context)
    reader = ServiceReader(name, context, top_level, enabled, networks, volumes, portable, scale or {})
    project = Project(
        name=name,
        services=_services(selection.with_base_images(top_level["services"], enabled), reader),
        networks=networks.used.values(),
        volumes=volumes.used.values(),
        disabled_services=[key for key in entries(top_level["services"]) if key not in enabled],
    )
    if project.ByteSize() > MAX_PROJECT_BYTES:
        raise document.place.error(_TOO_LARGE)
    return Loaded(project, list(context.warnings))


def outline(
    files: Sequence[Path] = (),
    *,
    project_name: str | None = None,
    env_files: Sequence[Path] = (),
    environment: Mapping[str, str] | None = None,
) -> Outline | None:
    """Finds the files as `load` does, or gives None. It checks no service, nor their variables."""
    context = _open(files, env_files, environment)
    if not context.files:
        return None
    name, document = _read(project_name, context, is_lenient=True)
    return Outline(name, list(entries(entries(document).get("services"))))


def _open(files: Sequence[Path], env_files: Sequence[Path], environment: Mapping[str, str] | None) -> Context:
    return discovery.open_context(files, env_files, os.environ if environment is None else environment)


def _read(project_name: str | None, context: Context, *, is_lenient: bool = False) -> tuple[str, Node]:
    if len(context.files) > documents.MAX_FILES:
        raise FailedPreconditionError(f"A project may have at most {documents.MAX_FILES} files.")
    parsed = [document for path in context.files for document in documents.parse(path)]
    name = discovery.project_name(project_name, parsed, context)
    context.variables = {**context.variables, "COMPOSE_PROJECT_NAME": name}
    # Not before now, since a name that lacks a variable might be another project's.
    context.is_lenient = is_lenient
    return name, documents.combined(parsed, context)


def _top_level(document: Node, context: Context) -> Fields:
    top_level = fields(document, documents.TOP_LEVEL_KEYS)
    for key, node in entries(document).items():
        # As a map, it is the usual home of an anchor.
        if key in EXTENSIONS and not isinstance(node.value, dict):
            context.warn(key_place(node), f"`{key}` does nothing at the top level. It is a key of a service.")
    if not 0 < len(named_entries(top_level.get("services"))) <= MAX_SERVICES:
        raise document.place.error(f"A project needs from 1 to {MAX_SERVICES} services, under `services`.")
    return top_level


def _check_scale(scale: Mapping[str, int], known: Collection[str], enabled: Collection[str]) -> None:
    selection.refuse_unknown(scale, known)
    for name, replicas in scale.items():
        if name not in enabled:
            raise FailedPreconditionError(
                f"{name} is not being deployed, so it cannot be scaled. Name it too."
            )
        if not 0 <= replicas <= MAX_REPLICAS:
            raise FailedPreconditionError(f"{name} may have from 0 to {MAX_REPLICAS:,} replicas.")


def _services(nodes: Fields, reader: ServiceReader) -> list[Service]:
    services: dict[str, Service] = {}
    size = containers = 0
    for name, node in nodes.items():
        service = reader.read(name, node)
        size, containers = size + service.ByteSize(), containers + len(service.replicas)
        if size > MAX_PROJECT_BYTES or containers > MAX_CONTAINERS:
            raise key_place(node).error(_TOO_LARGE)
        for other in services.values():
            if service.container_name and service.container_name == other.container_name:
                raise key_place(node).error(f"{name} and {other.name} have one `container_name`. Change one.")
        services[name] = service
    refuse_circles(services.values(), nodes)
    for name in reader.enabled:
        add_links(services[name], entries(nodes[name]), reader.project, services, reader.context)
    return list(services.values())
