"""Writes and reads the ids of jobs."""

import re
from typing import NamedTuple

# No project and no container can have an `@` in its name.
_JOB = re.compile(r"(?:job@)?([0-9]{1,15})(?:\.([0-9]{1,9}))?")


class JobId(NamedTuple):
    """A job, or without an index all the jobs of a submission."""

    number: int
    array_index: int | None = None

    def __str__(self) -> str:
        return f"job@{self.number}" if self.array_index is None else f"job@{self.number}.{self.array_index}"


def parse(text: str) -> JobId | None:
    match = _JOB.fullmatch(text)
    return JobId(int(match[1]), int(match[2]) if match[2] else None) if match else None
