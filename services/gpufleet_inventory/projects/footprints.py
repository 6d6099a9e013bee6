"""What a project has on each host: the containers that shims report, and what the inventory remembers."""

import copy
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from gpufleet.common.v1.container_pb2 import Container
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.project_service_pb2 import HostPlacement, ProjectPlacement
from gpufleet_inventory.projects.grouping import replica_key
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_inventory.store.transactions import Change


@dataclass(frozen=True)
class Footprint:
    host: Instance
    containers: list[Container]
    record: HostPlacement

    @property
    def replicas(self) -> set[str]:
        """Those that are there, or may be."""
        return {*(replica_key(c.service, c.replica) for c in self.containers), *self.record.asked_replicas}


def containers_on(host: Instance, project: str = "") -> Iterator[Container]:
    for reported in host.usage.containers:
        if project in ("", reported.project):
            container = copy.deepcopy(reported)
            container.instance = host.name
            yield container


class Footprints:
    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._records = store.records(ProjectPlacement)

    def of(self, project: str) -> dict[str, Footprint]:
        """By instance name. What is on a host that was removed from the fleet is left out."""
        records = self._by_shim(project)
        found = {}
        for host in self._store.cache:
            containers = list(containers_on(host, project))
            if containers or host.shim_id in records:
                found[host.name] = Footprint(host, containers, records.get(host.shim_id, HostPlacement()))
        return dict(sorted(found.items()))

    @asynccontextmanager
    async def editing(self, project: str, host: Instance) -> AsyncIterator[HostPlacement]:
        """What is changed in the record is stored at the end. An empty one is forgotten."""
        async with self._store.writing():
            records = self._by_shim(project)
            record = records.setdefault(host.shim_id, HostPlacement(shim_id=host.shim_id))
            yield record
            kept = [each for each in records.values() if each != HostPlacement(shim_id=each.shim_id)]
            before = self._records.get(project, ProjectPlacement(name=project))
            if (after := ProjectPlacement(name=project, hosts=kept)) != before:
                await self._store.commit(
                    Change(saved_records=[after]) if kept else Change(deleted_records=[after])
                )

    def _by_shim(self, project: str) -> dict[str, HostPlacement]:
        stored = self._records.get(project, ProjectPlacement())
        return {each.shim_id: copy.deepcopy(each) for each in stored.hosts}
