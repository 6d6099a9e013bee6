"""Writes and reads the ids of jobs and of their executions."""

import re

from gpufleet._job_ids import JobId, parse
from gpufleet.inventory.v1.queue_pb2 import JobRecord, Submission

__all__ = ["JobId", "execution_id", "origin_of", "parse"]

_EXECUTION = re.compile(r"job-[0-9]+-[0-9]+-([0-9a-f]+)-([0-9]{1,9})-[0-9]+")


def execution_id(submission: Submission, job: JobRecord, rank: int) -> str:
    """For the next time that the job is given hosts."""
    return f"job-{job.number}-{job.array_index}-{submission.uid}-{job.placement_count + 1}-{rank}"


def origin_of(execution_id: str) -> tuple[str, int]:
    """The uid of its submission, and which placement of its job it is of. A `run` is its own submission."""
    match = _EXECUTION.fullmatch(execution_id)
    return (match[1], int(match[2])) if match else (execution_id, 0)
