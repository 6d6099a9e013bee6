"""What a project has on each host, from what the host reports and what the inventory has stored."""

import copy
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gpufleet.common.v1.container_pb2 import Container
from gpufleet.inventory.v1.assignment_pb2 import Assignment
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.project_service_pb2 import HostPlacement, ProjectPlacement
from gpufleet_inventory.scheduling.groups import replica_key
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_offers import ownership
from gpufleet_offers.ownership import Maker
from gpufleet_rpc.errors import AlreadyExistsError


@dataclass(frozen=True)
class Footprint:
    """What one project has on one host."""

    host: Instance = field(default_factory=Instance)
    containers: list[Container] = field(default_factory=list)
    # The project's own named volumes.
    volumes: frozenset[str] = frozenset()
    # The replicas that have, or have had, volumes or paths of the host.
    anchored_replicas: frozenset[str] = frozenset()
    assignments: list[Assignment] = field(default_factory=list)
    # The host has some of it that was made under an earlier shim id.
    is_unadopted: bool = False
    # Of its containers, its data and its assignments.
    makers: frozenset[Maker] = frozenset()

    @functools.cached_property
    def replicas(self) -> set[str]:
        """The replicas that are there, or may be."""
        return {
            *map(key_of, self.containers),
            *(key for assignment in self.assignments for key in assignment.replicas),
        }


def key_of(container: Container) -> str:
    return replica_key(container.service, container.replica)


def containers_on(host: Instance, project: str = "") -> Iterator[Container]:
    for reported in host.usage.containers:
        if project in ("", reported.project):
            container = copy.deepcopy(reported)
            container.instance = host.name
            yield container


def footprints_of(
    project: str, hosts: InstanceCache, placement: ProjectPlacement | None, assignments: Iterable[Assignment]
) -> dict[str, Footprint]:
    """By instance name. What is on a host that was removed from the fleet is left out."""
    records = {record.shim_id: record for record in placement.hosts} if placement else {}
    assigned: dict[str, list[Assignment]] = {}
    for assignment in assignments:
        if assignment.project == project:
            assigned.setdefault(assignment.instance_id, []).append(assignment)
    found = {}
    for host in hosts:
        usage = host.usage
        containers = list(containers_on(host, project)) if usage.containers else []
        volumes = [volume for volume in usage.volumes if volume.project == project]
        is_unadopted = _is_unadopted(project, host, hosts, records)
        if containers or volumes or is_unadopted or host.shim_id in records or host.id in assigned:
            record = records.get(host.shim_id, HostPlacement())
            # A shim that does not tell may have a container with data.
            with_data = (c for c in containers if c.has_volumes or not c.HasField("has_volumes"))
            work: list[Container | Assignment] = [*containers, *assigned.get(host.id, [])]
            makers = {Maker(one.user, one.owner) for one in work} | {Maker(one.user) for one in volumes}
            makers |= {Maker(record.user)} if host.shim_id in records else set()
            found[host.name] = Footprint(
                host,
                containers,
                frozenset([*(volume.name for volume in volumes), *record.volumes]),
                frozenset([*map(key_of, with_data), *record.anchored_replicas]),
                assigned.get(host.id, []),
                is_unadopted,
                frozenset(makers),
            )
    return dict(sorted(found.items()))


def makers_of(footprints: Iterable[Footprint]) -> set[Maker]:
    return {maker for footprint in footprints for maker in footprint.makers}


def check_name_is_free(project: str, footprints: Iterable[Footprint], user_name: str) -> None:
    """Refuses a user the name of a project that has someone else's containers or data."""
    if whose := ownership.others(makers_of(footprints), user_name):
        raise AlreadyExistsError(
            f"The name {project} is taken by a project of {whose}. "
            "Choose another, with `deploy -p NAME` or `run --name NAME`."
        )


def how_to_adopt(project: str, host: Instance) -> str:
    return (
        f"{host.name} has containers or volumes of {project} from before its shim's identity changed. "
        f"Run `gpufleet host adopt {host.name} --project {project}` first."
    )


def _is_unadopted(project: str, host: Instance, hosts: InstanceCache, records: Iterable[str]) -> bool:
    if host.HasField("former_shim"):
        former = host.former_shim
        if project in former.projects or any(
            key in former.shim_ids and not hosts.with_shim(key) for key in records
        ):
            return True
    # What carries the id of another instance is that one's: the two use one Docker, or this is its clone.
    return any(
        other.name == project and not hosts.with_shim(other.shim_id)
        for other in host.usage.unadopted_projects
        if other.volumes or other.shim_id in (*host.former_shim.shim_ids, *records)
    )
