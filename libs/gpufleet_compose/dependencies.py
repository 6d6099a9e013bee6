"""Reads a service's dependencies, and refuses dependency cycles."""

import graphlib
from collections.abc import Collection

from gpufleet.common.v1 import project_pb2
from gpufleet.common.v1.project_pb2 import Dependency, Service
from gpufleet_compose.links import lending_service, linked_service
from gpufleet_compose.values import (
    Fields,
    choice,
    declared,
    entries,
    fields,
    flag,
    items,
    key_place,
    part,
    shown,
    spelt,
)
from gpufleet_documents import Node

_CONDITION = choice(
    {
        "service_started": project_pb2.CONDITION_STARTED,
        "service_healthy": project_pb2.CONDITION_HEALTHY,
        "service_completed_successfully": project_pb2.CONDITION_COMPLETED,
    }
)


def dependencies(service: Fields, known: Collection[str], enabled: Collection[str]) -> list[Dependency]:
    found = named_dependencies(service)
    for name, (node, dependency) in found.items():
        declared(node, "service", known)
        if name not in enabled and not dependency.optional:
            raise node.place.error(
                f"{shown(node)} is in a profile that is not chosen. Choose it, or set `required: false`."
            )
    return [dependency for name, (_, dependency) in sorted(found.items()) if name in enabled]


def named_dependencies(service: Fields) -> dict[str, tuple[Node, Dependency]]:
    """Those of `depends_on` and those that other keys imply, each with the value that names it."""
    implied = [(item, lending_service(item), False) for item in items(service.get("volumes_from"))]
    implied += [(item, linked_service(item), True) for item in items(service.get("links"))]
    for key in ("network_mode", "ipc", "pid"):
        if key in service and spelt(service[key]).startswith("service:"):
            implied.append((service[key], spelt(service[key]).removeprefix("service:"), True))
    found = {
        name: (
            part(node, name),
            Dependency(service=name, condition=project_pb2.CONDITION_STARTED, restart=restart),
        )
        for node, name, restart in implied
        if name is not None
    }
    for name, node in entries(service.get("depends_on")).items():
        found[name] = part(node.key or node, name), _dependency(name, node)
    return found


def _dependency(name: str, node: Node) -> Dependency:
    given = fields(node, ("condition", "required", "restart"))
    return Dependency(
        service=name,
        condition=_CONDITION(given["condition"]) if "condition" in given else project_pb2.CONDITION_STARTED,
        optional="required" in given and not flag(given["required"]),
        restart="restart" in given and flag(given["restart"]),
    )


def refuse_circles(services: Collection[Service], nodes: Fields) -> None:
    graph = {
        service.name: [dependency.service for dependency in service.dependencies]
        + [base.service for base in service.build.additional_contexts.values() if base.service]
        for service in services
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        circle = error.args[1][::-1]
        raise key_place(nodes[circle[0]]).error(
            f"These services wait for each other: {' -> '.join(circle)}. Remove one dependency."
        ) from None
