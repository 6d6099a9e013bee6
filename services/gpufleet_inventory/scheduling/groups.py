"""Which containers of a project must be on one host."""

from collections.abc import Iterable
from dataclasses import dataclass

from gpufleet.common.v1.project_pb2 import Project, Service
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


# Replicas that cannot be parted.
Unit = list[Replica]
# Units that are parted only when they must be: the replicas of one service.
Group = list[Unit]


def groups_of(project: Project) -> list[Group]:
    ties = {service.name: ties_of(service) for service in project.services}
    groups: list[Group] = []
    for names in _connected(ties):
        replicas = [
            Replica(service, number, ties[service.name])
            for service in project.services
            if service.name in names
            for number in service.replicas
        ]
        if replicas:
            is_tied = len(names) > 1 or replicas[0].ties.named_volumes
            groups.append([replicas] if is_tied else [[replica] for replica in replicas])
    return groups


def flat(units: Iterable[Unit]) -> list[Replica]:
    return [replica for unit in units for replica in unit]


def _connected(ties: dict[str, Ties]) -> list[set[str]]:
    """A named volume counts as one more member, so that it joins the services which use it."""
    parts: list[set[str]] = []
    for name, own in ties.items():
        members = {name, *(own.services & ties.keys()), *(f"volume:{volume}" for volume in own.named_volumes)}
        joined = members.union(*(part for part in parts if part & members))
        parts = [*(part for part in parts if not part & members), joined]
    return [part & ties.keys() for part in parts]
