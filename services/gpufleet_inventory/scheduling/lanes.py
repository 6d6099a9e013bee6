"""Sorts the waiting jobs into lanes, so that planning costs the same however many of them are alike."""

import bisect
import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from gpufleet.inventory.v1.queue_pb2 import JobRecord, Submission
from gpufleet_inventory.store.job_cache import JobCache

# Of one owner, in one pass of the planner.
MAX_LANES = 2000

# Lowest first: the priority, negated, and the submission's number.
Rank = tuple[int, int]


class Lane(NamedTuple):
    """What some waiting jobs have in common. If the first of them cannot start, none can."""

    owner: str
    user: str
    # Serialized.
    needs: bytes
    # Of the time limit. 0 is none.
    seconds: float
    # The sites that have refused them.
    refusing: frozenset[str]


class Waiting(NamedTuple):
    """A job that only lacks hosts."""

    # Its submission's, and then its index.
    rank: tuple[int, int, int]
    lane: Lane
    submission: Submission
    job: JobRecord


def lane_of(submission: Submission) -> Lane:
    return Lane(
        submission.owner,
        submission.user,
        submission.needs.SerializeToString(deterministic=True),
        submission.time_limit.ToNanoseconds() / 1e9,
        frozenset(refusal.site for refusal in submission.refusals),
    )


def waiting(submission: Submission, job: JobRecord, lane: Lane | None = None) -> Waiting:
    rank = -submission.priority, submission.number, job.array_index
    return Waiting(rank, lane or lane_of(submission), submission, job)


class Lanes:
    """The submissions that have a job which may start, by owner and lane."""

    def __init__(self, jobs: JobCache) -> None:
        self.jobs = jobs
        # By owner and user, as an admin may submit in a user's name. Every list is sorted.
        self._by_owner: dict[tuple[str, str], dict[Lane, list[Rank]]] = {}
        self._places: dict[int, tuple[Lane, Rank]] = {}
        self.update(jobs.by_number)

    def __bool__(self) -> bool:
        return bool(self._places)

    def update(self, numbers: Iterable[int]) -> None:
        """Call it for the submissions that have changed, or whose jobs have."""
        for number in numbers:
            self._remove(number)
            if (active := self.jobs.by_number.get(number)) and active.startable_count:
                lane, rank = lane_of(active.submission), (-active.submission.priority, number)
                self._places[number] = lane, rank
                bisect.insort(self._by_owner.setdefault(lane[:2], {}).setdefault(lane, []), rank)

    def lines(self) -> list["Line"]:
        return [Line(self._in_order(lanes)) for lanes in self._by_owner.values()]

    def is_outranked(self, job: Waiting) -> bool:
        """Whether its owner has a job of higher priority that may start."""
        return any(ranks[0][0] < job.rank[0] for ranks in self._by_owner.get(job.lane[:2], {}).values())

    def _in_order(self, lanes: Mapping[Lane, list[Rank]]) -> Iterator[Iterator[Waiting]]:
        for lane in heapq.nsmallest(MAX_LANES, lanes, key=lambda lane: lanes[lane][0]):
            yield self._members(lane, lanes[lane])

    def _members(self, lane: Lane, ranks: list[Rank]) -> Iterator[Waiting]:
        for _, number in ranks:
            active = self.jobs.by_number[number]
            for job in itertools.islice(active.waiting, active.startable_count):
                yield waiting(active.submission, job, lane)

    def _remove(self, number: int) -> None:
        if place := self._places.pop(number, None):
            lane, rank = place
            lanes = self._by_owner[lane[:2]]
            del lanes[lane][bisect.bisect_left(lanes[lane], rank)]
            if not lanes[lane]:
                del lanes[lane]
            if not lanes:
                del self._by_owner[lane[:2]]


class Line:
    """Goes through one owner's jobs in their order. It can leave out the rest of a lane."""

    def __init__(self, lanes: Iterable[Iterator[Waiting]]) -> None:
        self._heap = [(next(lane), lane) for lane in lanes]
        heapq.heapify(self._heap)

    def __bool__(self) -> bool:
        return bool(self._heap)

    @property
    def first(self) -> Waiting:
        return self._heap[0][0]

    def advance(self, *, leaves_lane: bool) -> None:
        _, lane = heapq.heappop(self._heap)
        if not leaves_lane and (following := next(lane, None)):
            heapq.heappush(self._heap, (following, lane))
