"""Finds stored jobs by what a caller has typed.

Every function blocks, and runs inside its caller's transaction.
"""

from collections.abc import Iterator
from typing import NamedTuple

from sqlmodel import Session

from gpufleet.inventory.v1.queue_pb2 import JobRecord
from gpufleet_inventory.jobs.arrays import MAX_ARRAY_JOBS
from gpufleet_inventory.scheduling import job_ids
from gpufleet_inventory.scheduling.job_ids import JobId
from gpufleet_inventory.store import job_rows
from gpufleet_inventory.store.job_cache import JobCache
from gpufleet_inventory.store.job_rows import Stored
from gpufleet_offers import ownership
from gpufleet_offers.ownership import Maker
from gpufleet_rpc.errors import InvalidArgumentError, NotFoundError, quoted


class Found(NamedTuple):
    """A job or a whole array."""

    id: JobId
    # The job, or the array's first.
    first: Stored

    @property
    def is_array(self) -> bool:
        return self.id.array_index is None and self.first.job.HasField("array_index")

    def check_may_touch(self, user_name: str) -> None:
        submission = self.first.submission
        ownership.check(str(self.id), [Maker(submission.user, submission.owner)], user_name)

    def single(self) -> Stored:
        if self.is_array:
            raise InvalidArgumentError(
                f"{self.id} is an array. Name one of its jobs, such as {self.first.job.id}. "
                f"`gpufleet jobs {self.id}` lists them."
            )
        return self.first

    def active(self, jobs: JobCache) -> Iterator[JobRecord]:
        if self.is_array:
            yield from jobs.by_number.get(self.id.number, ())
        elif job := jobs.by_id.get(str(self.id)):
            yield job


def find(session: Session, text: str, user_name: str) -> Found:
    job_id = job_ids.parse(text)
    if text and text.isprintable() and not (job_id and text.startswith("job@")):
        named = job_rows.latest_named(session, text, user_name)
        if job_id and named and named != job_id.number and _user_of(session, named) == user_name:
            raise InvalidArgumentError(
                f"{text} could mean {job_id}, or {JobId(named)}, which has that name. Type the whole id."
            )
        job_id = job_id or JobId(named or 0)
    for first in job_rows.page(session, 1, number=job_id.number, index=job_id.array_index) if job_id else ():
        if job_id and (job_id.array_index is None or first.job.HasField("array_index")):
            return Found(job_id, first)
    raise NotFoundError(f"There is no job {quoted(text)}. `gpufleet jobs --all` lists those that are kept.")


def _user_of(session: Session, number: int) -> str:
    return job_rows.page(session, 1, number=number)[0].submission.user


def members(session: Session, job_id: JobId) -> list[Stored]:
    return job_rows.page(session, MAX_ARRAY_JOBS, number=job_id.number, index=job_id.array_index)
