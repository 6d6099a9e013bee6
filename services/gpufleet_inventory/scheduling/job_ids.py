"""Writes and reads the ids of jobs and of their executions."""

import re
from typing import NamedTuple

from gpufleet.inventory.v1.queue_pb2 import JobRecord, Submission

# No project and no container can have an `@` in its name.
_JOB = re.compile(r"(?:job@)?([0-9]{1,15})(?:\.([0-9]{1,9}))?")
_EXECUTION = re.compile(r"job-[0-9]+-[0-9]+-([0-9a-f]+)-([0-9]{1,9})-[0-9]+")


class JobId(NamedTuple):
    """A job, or without an index all the jobs of a submission."""

    number: int
    array_index: int | None = None

    def __str__(self) -> str:
        return f"job@{self.number}" if self.array_index is None else f"job@{self.number}.{self.array_index}"


def parse(text: str) -> JobId | None:
    match = _JOB.fullmatch(text)
    return JobId(int(match[1]), int(match[2]) if match[2] else None) if match else None


def execution_id(submission: Submission, job: JobRecord, rank: int) -> str:
    """For the next time that the job is given hosts."""
    return f"job-{job.number}-{job.array_index}-{submission.uid}-{job.placement_count + 1}-{rank}"


def origin_of(execution_id: str) -> tuple[str, int]:
    """The uid of its submission, and which placement of its job it is of. A `run` is its own submission."""
    match = _EXECUTION.fullmatch(execution_id)
    return (match[1], int(match[2])) if match else (execution_id, 0)
