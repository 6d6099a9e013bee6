"""What placement must know of a service's engine configuration: what ties it to a host, or to others."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf.json_format import MessageToDict

from gpufleet.common.v1.project_pb2 import Service

_NAMESPACES = ("NetworkMode", "IpcMode", "PidMode")
_OF_SERVICE = "service:"


@dataclass(frozen=True)
class Ties:
    """The services, networks and volumes that tie a service to a host or to other services."""

    # The services that it waits for, or whose namespaces or volumes it uses.
    services: frozenset[str]
    networks: frozenset[str]
    named_volumes: frozenset[str]
    # Named, anonymous or bound: it may leave data on its host.
    has_volumes: bool


def ties_of(service: Service) -> Ties:
    config = MessageToDict(service.engine_config)
    host = _part(config, "HostConfig", dict)
    borrowed = [*(host.get(name) for name in _NAMESPACES), *_part(host, "VolumesFrom", list)]
    lenders = {str(source).split(":")[1] for source in borrowed if str(source).startswith(_OF_SERVICE)}
    endpoints = _part(_part(config, "NetworkingConfig", dict), "EndpointsConfig", dict)
    sources = list(_mount_sources(host))
    return Ties(
        services=frozenset(lenders | {dependency.service for dependency in service.dependencies}),
        networks=frozenset([*endpoints, _part(host, "NetworkMode", str)]),
        named_volumes=frozenset(source for source in sources if source and not source.startswith("/")),
        has_volumes=bool(sources or config.get("Volumes")),
    )


def variables_of(service: Service) -> dict[str, str]:
    lines = _part(MessageToDict(service.engine_config), "Env", list)
    return {name: value for line in lines for name, _, value in [str(line).partition("=")]}


def ports_of(service: Service) -> set[str]:
    """The ports of its host that it names. Without a name, the engine takes one that is free."""
    bindings = _part(_part(MessageToDict(service.engine_config), "HostConfig", dict), "PortBindings", dict)
    return {_part(one, "HostPort", str) for port in bindings for one in _part(bindings, port, list)} - {""}


def _mount_sources(host: dict[str, Any]) -> Iterator[str]:
    for bind in _part(host, "Binds", list):
        yield str(bind).partition(":")[0]
    for mount in _part(host, "Mounts", list):
        if _part(mount, "Type", str) in ("bind", "volume"):
            yield _part(mount, "Source", str)


def _part(whole: Any, name: str, kind: type) -> Any:
    """What has the wrong form is for the engine to refuse."""
    value = whole.get(name) if isinstance(whole, dict) else None
    return value if isinstance(value, kind) else kind()
