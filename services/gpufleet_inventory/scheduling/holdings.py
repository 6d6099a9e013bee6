"""What each owner has on the fleet, and whether a user's limit allows more."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpufleet.common.v1.usage_pb2 import HOLDER_KIND_JOB, HOLDER_KIND_PROJECT
from gpufleet.common.v1.user_pb2 import User
from gpufleet.inventory.v1.assignment_pb2 import Assignment
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.project_service_pb2 import ProjectPlacement
from gpufleet.inventory.v1.user_service_pb2 import Holding, Holdings
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_offers import holders
from gpufleet_rpc.errors import ResourceExhaustedError

MAX_ITEMS = 1000
_MOST_TOLD = 3


class OverLimitError(ResourceExhaustedError):
    """A user would hold more GPUs than they may."""


class OwnerIndex:
    """What the hosts report of each owner. A `DerivedIndex` keeps it up to date."""

    def __init__(self) -> None:
        # By owner, and then by instance id.
        self._holdings: dict[str, dict[str, list[Holding]]] = {}
        self._owners: dict[str, list[str]] = {}
        # By owner. One who holds none may be absent.
        self.gpu_counts = Counter[str]()

    def put(self, instance_id: str, instance: Instance) -> None:
        self.remove(instance_id)
        for owner, holding in _reported(instance):
            self._holdings.setdefault(owner, {}).setdefault(instance_id, []).append(holding)
            self._owners.setdefault(instance_id, []).append(owner)
        for owner in set(self._owners.get(instance_id, ())):
            self.gpu_counts[owner] += _count(self._holdings[owner][instance_id], [])

    def remove(self, instance_id: str) -> None:
        for owner in set(self._owners.pop(instance_id, ())):
            self.gpu_counts[owner] -= _count(self._holdings[owner].pop(instance_id), [])
            if not self._holdings[owner]:
                del self._holdings[owner], self.gpu_counts[owner]

    def of(self, owner: str) -> list[Holding]:
        return [holding for on_host in self._holdings.get(owner, {}).values() for holding in on_host]


def of(
    owner: str,
    index: OwnerIndex,
    hosts: InstanceCache,
    assignments: Iterable[Assignment],
    placements: Mapping[str, ProjectPlacement],
) -> Holdings:
    """All that the owner has, with what is on its way and the projects that are down and have data."""
    reported = index.of(owner)
    assigned = _assigned(owner, reported, hosts, assignments)
    kept = [
        Holding(project=placement.name, instance=host.name)
        for placement in placements.values()
        for record in placement.hosts
        if record.user == owner and (host := hosts.with_shim(record.shim_id))
    ]
    items = sorted({_key(item): item for item in (*kept, *assigned, *reported)}.values(), key=_key)
    return Holdings(gpu_count=_count(reported, assigned), items=items[:MAX_ITEMS])


def check_limit(
    user: User,
    index: OwnerIndex,
    hosts: InstanceCache,
    assignments: Sequence[Assignment],
    more: Sequence[Assignment],
) -> None:
    """A user who is past a lowered limit may still change their work, if it takes nothing more."""
    if not user.HasField("max_gpus"):
        return
    reported = index.of(user.name)
    before = _assigned(user.name, reported, hosts, assignments)
    count = _count(reported, _assigned(user.name, reported, hosts, [*assignments, *more]))
    if count > max(user.max_gpus, _count(reported, before)):
        held = {_key(item): describe(item) for item in (*before, *reported) if item.accelerator_ids}
        told = [*list(held.values())[:_MOST_TOLD], *(["more"] if len(held) > _MOST_TOLD else [])]
        raise OverLimitError(
            f"{user.name} may hold {holders.gpus(user.max_gpus)} at once, and this would make {count}. "
            f"{user.name} holds {', '.join(told) or 'none now'}."
        )


def describe(holding: Holding) -> str:
    what = f"the project {holding.project}" if holding.project else f"the allocation {holding.allocation_id}"
    return f"{holding.job_id or what} ({holders.gpus(len(holding.accelerator_ids))} on {holding.instance})"


def _reported(host: Instance) -> Iterator[tuple[str, Holding]]:
    usage = host.usage
    for allocation in usage.allocations:
        ids = allocation.accelerator_ids
        yield allocation.owner, Holding(allocation_id=allocation.id, instance=host.name, accelerator_ids=ids)
    projects, jobs = (defaultdict[tuple[str, str], list[str]](list) for _ in range(2))
    of_jobs = {execution.id for execution in usage.executions if execution.job_id}
    projects.update({(one.owner, one.project): [] for one in usage.containers if one.project not in of_jobs})
    projects.update({(volume.user, volume.project): [] for volume in usage.volumes})
    for use in usage.accelerators:
        for holder in use.holders:
            if holder.kind == HOLDER_KIND_PROJECT:
                projects[holder.user, holder.name].append(use.accelerator_id)
            elif holder.kind == HOLDER_KIND_JOB:
                jobs[holder.user, holder.name].append(use.accelerator_id)
    for (owner, job_id), held in jobs.items():
        yield owner, Holding(job_id=job_id, instance=host.name, accelerator_ids=held)
    for (owner, project), held in projects.items():
        volumes = [one.name for one in usage.volumes if (one.user, one.project) == (owner, project)]
        yield owner, Holding(project=project, instance=host.name, accelerator_ids=held, volumes=volumes)


def _assigned(
    owner: str, reported: list[Holding], hosts: InstanceCache, assignments: Iterable[Assignment]
) -> list[Holding]:
    """The owner's work that is in flight or in doubt. An allocation that is reported is neither."""
    made = {holding.allocation_id for holding in reported}
    return [
        Holding(
            allocation_id="" if assignment.project or assignment.job_id else assignment.name,
            job_id=assignment.job_id,
            project=assignment.project,
            instance=host.name,
            accelerator_ids=assignment.accelerator_ids,
        )
        for assignment in assignments
        if assignment.owner == owner
        and assignment.name not in made
        and (host := hosts.by_id(assignment.instance_id))
    ]


def _count(reported: list[Holding], assigned: list[Holding]) -> int:
    """Two assignments that were planned for one accelerator count twice, as the shim may give another."""
    held = {(holding.instance, id_) for holding in reported for id_ in holding.accelerator_ids}
    coming = {
        (_key(holding), id_)
        for holding in assigned
        for id_ in holding.accelerator_ids
        if not ((holding.project or holding.job_id) and (holding.instance, id_) in held)
    }
    return len(held) + len(coming)


def _key(holding: Holding) -> tuple[str, str, str]:
    return holding.project, holding.allocation_id or holding.job_id, holding.instance
