"""What placement must know of a service's engine configuration: what ties it to a host, or to others."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf.json_format import MessageToDict

from gpufleet.common.v1.project_pb2 import Service
from gpufleet_inventory.scheduling import ports

_NAMESPACES = ("NetworkMode", "IpcMode", "PidMode")
_OF_SERVICE = "service:"


@dataclass(frozen=True)
class Ties:
    """What ties a service to a host or to other services."""

    # The services that it waits for, or whose namespaces, volumes or images it uses.
    services: frozenset[str]
    networks: frozenset[str]
    named_volumes: frozenset[str]
    # Named, anonymous or bound: it may leave data on its host.
    has_volumes: bool
    # The sources of its local binds that it may write to.
    written_paths: frozenset[str]
    ports: tuple[str, ...]


def ties_of(service: Service) -> Ties:
    config = MessageToDict(service.engine_config)
    host = _part(config, "HostConfig", dict)
    borrowed = [*(host.get(name) for name in _NAMESPACES), *_part(host, "VolumesFrom", list)]
    lenders = {str(source).split(":")[1] for source in borrowed if str(source).startswith(_OF_SERVICE)}
    endpoints = _part(_part(config, "NetworkingConfig", dict), "EndpointsConfig", dict)
    mounts = list(_mounts(host))
    sources = [source for source, _ in mounts]
    read_only = set(sources) - {source for source, is_read_only in mounts if not is_read_only}
    bases = {context.service for context in service.build.additional_contexts.values() if context.service}
    return Ties(
        services=frozenset(lenders | bases | {dependency.service for dependency in service.dependencies}),
        networks=frozenset([*endpoints, _part(host, "NetworkMode", str)]),
        named_volumes=frozenset(source for source in sources if source and not source.startswith("/")),
        has_volumes=bool(sources or config.get("Volumes") or service.local_binds),
        written_paths=frozenset(bind.source for bind in service.local_binds) - read_only,
        ports=tuple(sorted(_ports(host))),
    )


def variables_of(service: Service) -> dict[str, str]:
    lines = _part(MessageToDict(service.engine_config), "Env", list)
    return {name: value for line in lines for name, _, value in [str(line).partition("=")]}


def ports_of(service: Service) -> set[str]:
    """The ports of its host that it names. Given none or a range, the engine takes one that is free."""
    return _ports(_part(MessageToDict(service.engine_config), "HostConfig", dict))


def _ports(host: dict[str, Any]) -> set[str]:
    bindings = {} if host.get("NetworkMode") in ("host", "none") else _part(host, "PortBindings", dict)
    return {
        ports.written(_part(binding, "HostIp", str), number, target.partition("/")[2])
        for target in bindings
        for binding in _part(bindings, target, list)
        if (number := _part(binding, "HostPort", str).lstrip("0")).isdecimal()
    }


def _mounts(host: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """Each one's source, and whether it is read-only."""
    for bind in _part(host, "Binds", list):
        source, *rest = str(bind).split(":")
        yield source, len(rest) > 1 and "ro" in rest[-1].split(",")
    for mount in _part(host, "Mounts", list):
        if _part(mount, "Type", str) in ("bind", "volume"):
            yield _part(mount, "Source", str), _part(mount, "ReadOnly", bool)


def _part(whole: Any, name: str, kind: type) -> Any:
    """What has the wrong form is for the engine to refuse."""
    value = whole.get(name) if isinstance(whole, dict) else None
    return value if isinstance(value, kind) else kind()
