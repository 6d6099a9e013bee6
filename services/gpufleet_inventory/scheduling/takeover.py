"""Finds the host on which Docker Compose runs a project that an admin takes over."""

from collections.abc import Iterator

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_inventory.scheduling.feasibility import Feasibility
from gpufleet_inventory.scheduling.reasons import some_of
from gpufleet_rpc.errors import FailedPreconditionError, NotFoundError


def host_of(feasibility: Feasibility) -> Instance | None:
    """None if the project is gpufleet's already, so that the command is safe to repeat."""
    project, having = feasibility.request.project, _having(feasibility)
    machines = {name for service in project.services for name in service.machines}
    if not having and feasibility.footprints:
        return None
    if not having:
        raise NotFoundError(
            f"No host reports containers of Docker Compose for a project named {project.name}. "
            "Give the name that `docker compose ls` shows with -p. A shim that is too old reports none."
        )
    named = [host for host in having if machines & {host.name, host.id}]
    for choice in (having, named, list(filter(feasibility.is_origin, having))):
        if len(choice) == 1:
            return choice[0]
    raise FailedPreconditionError(
        f"Docker Compose has a project named {project.name} on {_listed(having)}. Choose one with x-machines."
    )


def notes(feasibility: Feasibility) -> Iterator[str]:
    """Without a word, a deploy would start beside that project with empty volumes."""
    request = feasibility.request
    is_new = not (request.takes_over or request.must_be_new or feasibility.footprints)
    if is_new and (having := _having(feasibility)):
        yield (
            f"Docker Compose has a project named {request.project.name} on {_listed(having)}. "
            "An admin can replace it, and keep its volumes, with --take-over."
        )


def _having(feasibility: Feasibility) -> list[Instance]:
    name = feasibility.request.project.name
    return [host for host in feasibility.hosts if name in host.usage.compose_projects]


def _listed(hosts: list[Instance]) -> str:
    return some_of([host.name for host in hosts])
