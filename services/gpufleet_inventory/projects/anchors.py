"""Remembers on which hosts a project has had data, so that it goes back there after a `down`.

Hosts report their named volumes themselves. This also covers paths of the host, and older shims.
"""

from collections.abc import Collection

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.project_service_pb2 import HostPlacement, ProjectPlacement
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_inventory.store.transactions import Change


class Anchors:
    """The stored `ProjectPlacement` records."""

    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._placements = store.records(ProjectPlacement)

    def get(self, project: str, host: Instance) -> HostPlacement:
        own = (record for record in self._of(project) if record.shim_id == host.shim_id)
        return next(own, HostPlacement(shim_id=host.shim_id))

    async def set(
        self,
        project: str,
        host: Instance,
        replicas: Collection[str],
        volumes: Collection[str],
        user_name: str = "",
    ) -> None:
        """Call it while holding the project's lock. With no replicas and no volumes, it forgets the host."""
        record = HostPlacement(
            shim_id=host.shim_id, anchored_replicas=sorted(replicas), volumes=sorted(volumes)
        )
        record.user = user_name if replicas or volumes else ""
        if record == self.get(project, host):
            return
        async with self._store.writing():
            others = [other for other in self._of(project) if other.shim_id != host.shim_id]
            after = ProjectPlacement(
                name=project, hosts=[*others, *([record] if replicas or volumes else [])]
            )
            await self._store.commit(
                Change(saved_records=[after]) if after.hosts else Change(deleted_records=[after])
            )

    def _of(self, project: str) -> list[HostPlacement]:
        return list(self._placements.get(project, ProjectPlacement()).hosts)
