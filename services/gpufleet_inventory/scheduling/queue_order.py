"""The order in which waiting jobs get their turn."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping

from gpufleet.inventory.v1.queue_pb2 import Standing
from gpufleet_inventory.scheduling import fair_share, lanes
from gpufleet_inventory.scheduling.lanes import Line, Waiting
from gpufleet_inventory.scheduling.snapshot import QueueSnapshot

_RESERVED, _OVERDUE, _FAIR_SHARE = range(3)
_NO_STANDING = Standing()
# What each running job counts for, so that those who use no GPU take turns too.
_JOB_HOURS = 1e-3

# Lowest first: an admin's priority, the tier, the standing within that, and the submission's number.
_Key = tuple[int, int, float, int]


class QueueOrder:
    """Merges the owners' lines. A user's priority has had its say within their own."""

    def __init__(self, queue: QueueSnapshot, held: Mapping[str, int]) -> None:
        """`held` counts each owner's GPUs, and rises as their jobs are started."""
        self._queue, self._held = queue, held
        self._charged_hours = defaultdict[str, float](float)

    def charge(self, owner: str, gpu_hours: float = _JOB_HOURS) -> None:
        """Counts a job that is yet to run."""
        self._charged_hours[owner] += gpu_hours

    def go_through(
        self, visit: Callable[[Waiting, bool], bool], is_over: Callable[[], bool], but: Collection[str] = ()
    ) -> None:
        """`visit` is told whether the job is overdue. It returns False to leave out the rest of its lane."""
        keeping = {waiting.job.id: waiting for waiting in self._keeping_their_place()}
        lines = [*(Line([iter([waiting])]) for waiting in keeping.values()), *self._queue.lanes.lines()]

        def key(number: int, *, is_first: bool) -> _Key:
            return self._key(lines[number].first, is_first=is_first, keeps_its_place=number < len(keeping))

        turns = [(key(number, is_first=True), number) for number in range(len(lines))]
        heapq.heapify(turns)
        while turns and not is_over():
            (_, tier, *_), number = heapq.heappop(turns)
            line = lines[number]
            job_id = line.first.job.id
            is_done = job_id in but or (job_id in keeping and number >= len(keeping))
            goes_on = is_done or visit(line.first, tier == _OVERDUE)
            line.advance(leaves_lane=not goes_on)
            if line:
                heapq.heappush(turns, (key(number, is_first=False), number))

    def _keeping_their_place(self) -> Iterator[Waiting]:
        for job in filter(None, map(self._queue.jobs.by_id.get, self._queue.reservations)):
            active = self._queue.jobs.by_number[job.number]
            waiting = lanes.waiting(active.submission, job)
            may_start = not job.nodes and active.position(job) < active.startable_count
            if may_start and not self._queue.lanes.is_outranked(waiting):
                yield waiting

    def _key(self, waiting: Waiting, *, is_first: bool, keeps_its_place: bool) -> _Key:
        queue, submission = self._queue, waiting.submission
        priority, owner = 0 if submission.user else -submission.priority, submission.owner
        if keeps_its_place:
            since = queue.reservations[waiting.job.id].create_time.ToNanoseconds()
            return priority, _RESERVED, since, submission.number
        standing = queue.standings.get(owner, _NO_STANDING)
        if is_first and fair_share.is_overdue(standing, submission.submit_time.seconds, queue.now):
            return priority, _OVERDUE, 0, submission.number
        hours = fair_share.gpu_hours(standing, queue.now) + self._charged_hours[owner]
        hours += self._held[owner] * fair_share.HELD_GPU_HOURS + queue.jobs.placed_counts[owner] * _JOB_HOURS
        return priority, _FAIR_SHARE, hours / queue.user(owner).shares, submission.number
