"""The planner's pass over the queue: which jobs start now, and what is kept for those that cannot."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gpufleet.common.v1.usage_pb2 import HOLDER_KIND_JOB, Holder
from gpufleet.inventory.v1.assignment_pb2 import DESIRED_STATE_RUNNING, OBSERVED_STATE_IN_FLIGHT, Assignment
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_inventory.auth import users
from gpufleet_inventory.hosts.capabilities import PODS
from gpufleet_inventory.scheduling import clusters, fair_share, job_ids
from gpufleet_inventory.scheduling.fitting import Counts, Fit
from gpufleet_inventory.scheduling.lanes import Lane, Waiting
from gpufleet_inventory.scheduling.loads import SOMETIME, Booking, Load
from gpufleet_inventory.scheduling.queue_order import QueueOrder
from gpufleet_inventory.scheduling.ranking import Ranking
from gpufleet_inventory.scheduling.snapshot import ProposedFleet, QueueSnapshot, held_by, holder_of
from gpufleet_inventory.scheduling.timetable import Reserved, Timetable
from gpufleet_inventory.store.job_cache import cluster_of
from gpufleet_offers import choosing
from gpufleet_offers.devices import devices
from gpufleet_offers.spec import Demand, GpuSpec
from gpufleet_rpc.errors import GpufleetError

# In one pass, so that the hosts' reports are stored between the passes of a long burst.
MAX_STARTS = 200
MAX_RESERVATIONS = 16
# A forecast goes on for so many jobs, and for fewer on a large fleet.
MAX_ESTIMATES = 1000
_MOST_HOSTS_FORECAST = 50_000


class Start(NamedTuple):
    """A job that has been given its hosts."""

    waiting: Waiting
    # In order of rank.
    assignments: list[Assignment]
    was_overdue: bool


class Blocked(NamedTuple):
    """The first job of a lane that cannot start."""

    waiting: Waiting
    fit: Fit
    # Set if it is its user's limit that it waits for.
    max_gpus: int | None = None


@dataclass
class QueuePlan:
    """What one pass has found."""

    starts: list[Start] = field(default_factory=list)
    blocked: dict[Lane, Blocked] = field(default_factory=dict)
    # By job id.
    reservations: dict[str, Reserved] = field(default_factory=dict)
    estimates: dict[str, float] = field(default_factory=dict)
    # The jobs that go first in the next pass too, as something has been kept idle for them.
    keeping_their_place: set[str] = field(default_factory=set)


class JobPlanner:
    """Makes one pass. It books on the proposed fleet all that it starts, and all that it keeps idle."""

    def __init__(self, hosts: ProposedFleet, queue: QueueSnapshot) -> None:
        self._hosts, self._queue, self._plan = hosts, queue, QueuePlan()
        self._timetable = Timetable(queue.now)
        self._fits: dict[tuple[object, ...], Fit] = {}
        # Needs that have a reservation, each with its owner.
        self._reserved: set[tuple[str, bytes]] = set()
        # By owner: the GPUs that are held or on their way, and those that are reserved.
        self._held, self._kept = Counter(hosts.snapshot.owners.gpu_counts), Counter[str]()
        self._order = QueueOrder(queue, self._held)
        self._at_limit: set[str] = set()
        for assignment in hosts.assignments:
            self._count(assignment)

    def plan(self) -> QueuePlan:
        self._order.go_through(self._start_or_reserve, lambda: len(self._plan.starts) >= MAX_STARTS)
        for job_id, reserved in self._plan.reservations.items():
            owner = self._queue.jobs.by_number[self._queue.jobs.by_id[job_id].number].submission.owner
            holder = Holder(kind=HOLDER_KIND_JOB, name=f"the reservation for {job_id}", user=owner or None)
            for load, ids in reserved.places:
                self._hosts.keep_idle(load.host, ids, holder)
        return self._plan

    def forecast(self) -> None:
        """Adds estimates to the plan, by reserving for one job after another. Call it after `plan`."""
        most = min(MAX_ESTIMATES, _MOST_HOSTS_FORECAST // max(1, len(self._queue.loads.by_id)))
        planned = {*self._plan.reservations, *(start.waiting.job.id for start in self._plan.starts)}
        self._order.go_through(self._estimate, lambda: len(self._plan.estimates) >= most, but=planned)

    def _start_or_reserve(self, waiting: Waiting, is_overdue: bool) -> bool:
        lane, fit = waiting.lane, self._fit(waiting)
        if lane in self._plan.blocked and self._plan.blocked[lane].waiting.rank < waiting.rank:
            return False
        places = self._place(waiting, fit) if self._may_hold(lane, fit.least_gpu_count) else None
        if places and self._may_hold(lane, sum(len(ids) for _, ids in places)):
            self._start(waiting, fit, places, is_overdue)
            return True
        is_at_limit = lane.user in self._at_limit and fit.has_gpus
        self._plan.blocked.setdefault(
            lane, Blocked(waiting, fit, self._queue.max_gpus(lane.user) if is_at_limit else None)
        )
        if not is_at_limit and self._deserves_reservation(waiting, fit):
            self._reserve(waiting, fit)
        return False

    def _may_hold(self, lane: Lane, count: int) -> bool:
        """Once a user's job waits for their limit, so do their later ones, or small ones would starve it."""
        most = self._queue.max_gpus(lane.user)
        if most is None or not count:
            return True
        if self._held[lane.user] + self._kept[lane.user] + count > most:
            self._at_limit.add(lane.user)
        return lane.user not in self._at_limit

    def _place(self, waiting: Waiting, fit: Fit) -> list[tuple[Load, list[str]]] | None:
        alike: dict[object, list[tuple[Load, list[str]]]] = {}
        failed, seconds = waiting.job.failed_instance_ids, self._seconds(waiting, fit)
        loads = self._candidates(fit, lambda host: host.id not in failed)
        if failed:
            loads = itertools.chain(loads, self._candidates(fit, lambda host: host.id in failed))
        for load in loads:
            if (kept := self._timetable.kept_from(load, fit, seconds)) is None:
                continue
            host = self._hosts.proposed(load.host)
            with contextlib.suppress(GpufleetError):
                ids = (
                    [one.id for one in choosing.choose(host, fit.needs.gpu, taken=kept)]
                    if fit.has_gpus
                    else []
                )
                # `all` would otherwise make do with what a reservation leaves.
                if (fit.needs.gpu.all and kept) or (cluster_of(load.site) and clusters.why_not_on(host, ids)):
                    continue
                like = alike.setdefault(_likeness(host, ids) if fit.needs.nodes > 1 else None, [])
                like.append((load, ids))
                if len(like) == fit.needs.nodes:
                    return like
        return None

    def _candidates(self, fit: Fit, only: Callable[[Instance], bool]) -> Iterator[Load]:
        """Best first."""
        by_id, needs = self._queue.loads.by_id, fit.needs
        if not fit.has_gpus or needs.instance_ids:
            loads = (load for load, _ in self._open(fit) if only(load.host))
            yield from sorted(loads, key=self._spares_accelerators)
            return

        def is_allowed(host: Instance) -> bool:
            return only(host) and by_id[host.id] in fit and self._is_open(by_id[host.id], fit)

        for capability in (needs.capability, PODS) if fit.has_pods else (needs.capability,):
            ranking = Ranking(self._hosts, needs.gpu, capability, needs.fleet)
            yield from (by_id[host.id] for host in ranking.best_first(is_allowed))

    def _spares_accelerators(self, load: Load) -> tuple[bool, int, str]:
        return bool(load.profile.kinds), self._timetable.work_count(load), load.host.name

    def _open(self, fit: Fit) -> Iterator[tuple[Load, Counts]]:
        return ((load, counts) for load, counts in fit if self._is_open(load, fit))

    def _is_open(self, load: Load, fit: Fit) -> bool:
        return load.is_open and not (self._queue.pauses and self._queue.pause_of(load.site, fit.needs))

    def _start(
        self, waiting: Waiting, fit: Fit, places: list[tuple[Load, list[str]]], is_overdue: bool
    ) -> None:
        submission = waiting.submission
        assignments = [
            Assignment(
                name=job_ids.execution_id(submission, waiting.job, rank),
                instance_id=load.host.id,
                cluster=cluster_of(load.site),
                owner=submission.owner,
                user=submission.user,
                token_name=submission.token_name,
                job_id=waiting.job.id,
                accelerator_ids=ids,
                cpus=fit.cpus,
                memory_mib=fit.needs.memory_mib,
                hold_seconds=self._seconds(waiting, fit),
                desired_state=DESIRED_STATE_RUNNING,
                observed_state=OBSERVED_STATE_IN_FLIGHT,
            )
            for rank, (load, ids) in enumerate(places)
        ]
        for assignment in assignments:
            self._hosts.book(assignment)
            self._count(assignment)
        self._order.charge(submission.owner)
        self._plan.starts.append(Start(waiting, assignments, is_overdue))

    def _count(self, assignment: Assignment) -> None:
        """Counts what its host's report does not show yet."""
        usage = (self._hosts.snapshot.hosts.by_id(assignment.instance_id) or Instance()).usage
        ids = set(assignment.accelerator_ids) - held_by(usage, holder_of(assignment))
        self._held[assignment.owner] += len(ids)
        if assignment.job_id or assignment.observed_state == OBSERVED_STATE_IN_FLIGHT:
            is_reported = any(execution.id == assignment.name for execution in usage.executions)
            cpus, memory_mib = (0, 0) if is_reported else (assignment.cpus, assignment.memory_mib)
            end = self._timetable.end_after(assignment.hold_seconds)
            self._timetable.book(assignment.instance_id, Booking(ids, cpus, memory_mib, end))

    def _deserves_reservation(self, waiting: Waiting, fit: Fit) -> bool:
        """A search of every host is spared where nothing that it could use is idle."""
        lane = waiting.lane
        if len(self._plan.reservations) >= MAX_RESERVATIONS or (lane.owner, lane.needs) in self._reserved:
            return False
        if (
            fit.cpus
            or fit.needs.memory_mib
            or fit.needs.instance_ids
            or self._queue.max_gpus(lane.user) is not None
        ):
            return True
        any_one = Demand(GpuSpec(fit.spec.vendor, fit.spec.names, fit.spec.memory_gb))
        matches = self._hosts.matches(fit.needs.fleet, any_one)
        return any(next(hosts, None) for _, _, hosts in matches) or waiting.job.id in self._queue.reservations

    def _reserve(self, waiting: Waiting, fit: Fit) -> None:
        job_id, lane = waiting.job.id, waiting.lane
        if reserved := self._book_ahead(waiting, fit):
            self._reserved.add((lane.owner, lane.needs))
            self._kept[lane.owner] += sum(len(ids) for _, ids in reserved.places)
            self._plan.reservations[job_id] = reserved
            if reserved.holds_back or job_id in self._queue.reservations:
                self._plan.keeping_their_place.add(job_id)

    def _estimate(self, waiting: Waiting, _is_overdue: bool) -> bool:
        fit, owner = self._fit(waiting), waiting.lane.owner
        # When a user's limit will allow it is not known.
        if not self._may_hold(waiting.lane, fit.least_gpu_count) or not (
            reserved := self._book_ahead(waiting, fit)
        ):
            return False
        self._kept[owner] += fit.least_gpu_count
        hours = fit.least_gpu_count * max(self._seconds(waiting, fit) / 3600, fair_share.HELD_GPU_HOURS)
        self._order.charge(owner, hours)
        return reserved.start < SOMETIME

    def _book_ahead(self, waiting: Waiting, fit: Fit) -> Reserved | None:
        reserved = self._timetable.reserve(fit, self._open(fit), self._seconds(waiting, fit))
        if reserved and reserved.start < SOMETIME:
            self._plan.estimates[waiting.job.id] = reserved.start
        return reserved

    def _fit(self, waiting: Waiting) -> Fit:
        lane = waiting.lane
        if (key := (lane.needs, lane.refusing, lane.user)) not in self._fits:
            self._fits[key] = self._queue.fit(waiting.submission.needs, lane.user, lane.refusing)
        return self._fits[key]

    def _seconds(self, waiting: Waiting, fit: Fit) -> float:
        user = self._queue.user(waiting.lane.user) if waiting.lane.user else None
        return users.time_limit(user, waiting.submission.time_limit, has_gpus=fit.has_gpus)


def _likeness(host: Instance, ids: list[str]) -> object:
    return frozenset(device.kind for device in devices(host) if device.accelerator.id in ids), len(ids)
