"""Translates `links`, `external_links` and `volumes_from`, which name other containers."""

from collections.abc import Mapping

from gpufleet.common.v1.project_pb2 import Service
from gpufleet_compose.context import Context
from gpufleet_compose.values import Fields, items, matching, spelt
from gpufleet_documents import Node

_NAME = r"[a-zA-Z0-9._-]+"
_LINK = matching(rf"{_NAME}(:[^\s:]+)?", "NAME or NAME:ALIAS")
_SOURCE = matching(
    rf"(container:)?{_NAME}(:r[ow])?", "SERVICE or container:NAME, and then perhaps :ro or :rw"
)


def linked_service(item: Node) -> str:
    return _LINK(item).partition(":")[0]


def lending_service(item: Node) -> str | None:
    """The service that an item of `volumes_from` names, unless it names a container."""
    return None if _SOURCE(item).startswith("container:") else spelt(item).partition(":")[0]


def volumes_from(node: Node) -> list[str]:
    sources = (
        f"service:{spelt(item)}" if lending_service(item) else spelt(item).removeprefix("container:")
        for item in items(node)
    )
    return list(dict.fromkeys(sources))


def add_links(
    service: Service, given: Fields, project: str, services: Mapping[str, Service], context: Context
) -> None:
    """A link is a name for another container, which only this one can look up."""
    links = []
    for item in items(given.get("links")):
        name, _, alias = _LINK(item).partition(":")
        other = services.get(name, Service())
        for number in other.replicas:
            container = other.container_name or f"{project}-{name}-{number}"
            links += [
                f"{container}:{known_as}" for known_as in (alias or name, f"{name}-1", f"{project}-{name}-1")
            ]
            context.spend(item.place, sum(map(len, links[-3:])))
    for item in items(given.get("external_links")):
        name, _, alias = _LINK(item).partition(":")
        links.append(f"{name}:{alias or name}")
    if not (links := list(dict.fromkeys(links))):
        return
    body = service.engine_config.fields
    if "NetworkingConfig" not in body:
        body["HostConfig"].struct_value["Links"] = links
        return
    for endpoint in (
        body["NetworkingConfig"].struct_value.fields["EndpointsConfig"].struct_value.fields.values()
    ):
        endpoint.struct_value["Links"] = links
