"""Which containers of a project must be on one host."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from gpufleet.common.v1.project_pb2 import CONDITION_COMPLETED, Project, Service
from gpufleet_docker.images import split_tag
from gpufleet_inventory.scheduling.engine_config import Ties, ties_of


def replica_key(service: str, number: int) -> str:
    return f"{service}/{number}"


@dataclass(frozen=True, eq=False)
class Replica:
    """One container of a service that is to be placed."""

    service: Service
    number: int
    ties: Ties

    @property
    def key(self) -> str:
        return replica_key(self.service.name, self.number)

    @property
    def name(self) -> str:
        """For people."""
        is_alone = len(self.service.replicas) == 1
        return self.service.name if is_alone else f"replica {self.number} of {self.service.name}"


# Replicas that cannot be parted.
Unit = list[Replica]
# Units that are parted only when they must be: the replicas of one service.
Group = list[Unit]


def groups_of(project: Project, *, by_paths: bool = True) -> list[Group]:
    """With `by_paths`, what binds a local path that a container may write to is tied by it."""
    ties = _ties_of_all(project)
    written = {path for own in ties.values() for path in own.written_paths if by_paths}
    paths = _shared_paths(project, written)
    shared = {name: paths[name] | own.named_volumes for name, own in ties.items()}
    groups: list[Group] = []
    for names in _connected(ties, shared):
        replicas = [
            Replica(service, number, ties[service.name])
            for service in project.services
            if service.name in names
            for number in service.replicas
        ]
        if replicas:
            is_tied = len(names) > 1 or shared[replicas[0].service.name]
            groups.append([replicas] if is_tied else [[replica] for replica in replicas])
    return groups


def flat(units: Iterable[Unit]) -> list[Replica]:
    return [replica for unit in units for replica in unit]


def one_offs(project: Project) -> set[str]:
    """The services that another one waits for to finish."""
    dependencies = (one for service in project.services for one in service.dependencies)
    return {one.service for one in dependencies if one.condition == CONDITION_COMPLETED}


def _ties_of_all(project: Project) -> dict[str, Ties]:
    """An image that is built exists only on the host of the service that builds it."""
    builders = {
        split_tag(image): service.name
        for service in project.services
        if service.HasField("build")
        for image in (service.image, *service.build.tags)
    }
    ties, finishing = {}, one_offs(project)
    for service in project.services:
        own = ties_of(service)
        if not service.HasField("build") and (builder := builders.get(split_tag(service.image))):
            own = replace(own, services=own.services | {builder})
        # A server may follow it on its port. Whether that is free until then is left to the shim.
        ties[service.name] = replace(own, ports=()) if service.name in finishing else own
    return ties


def _shared_paths(project: Project, written: Collection[str]) -> dict[str, set[str]]:
    """By service, the written paths that lie at, above or below one of its local binds."""
    at_or_below = defaultdict[str, set[str]](set)
    for path in written:
        for folder in _up_from(path):
            at_or_below[folder].add(path)
    shared: dict[str, set[str]] = {service.name: set() for service in project.services}
    for service in project.services:
        for bind in service.local_binds:
            shared[service.name] |= at_or_below[bind.source]
            shared[service.name].update(folder for folder in _up_from(bind.source) if folder in written)
    return shared


def _up_from(path: str) -> Iterator[str]:
    yield path
    yield from map(str, PurePosixPath(path).parents)


def _connected(ties: dict[str, Ties], shared: dict[str, set[str]]) -> list[set[str]]:
    """A volume or a path counts as one more member, so that it joins the services which use it."""
    parts: list[set[str]] = []
    for name, own in ties.items():
        members = {name, *(own.services & ties.keys()), *(f"volume:{volume}" for volume in shared[name])}
        joined = members.union(*(part for part in parts if part & members))
        parts = [*(part for part in parts if not part & members), joined]
    return [part & ties.keys() for part in parts]
