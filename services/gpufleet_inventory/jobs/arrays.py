"""Parses an array in Slurm's grammar: `1-20`, `0-15:4`, `1,5-7`, and `%4` for four at once."""

import re
from typing import NamedTuple

from gpufleet_rpc.errors import InvalidArgumentError, quoted

MAX_ARRAY_JOBS = 10_000
MAX_LENGTH = 100_000
_NUMBER = "([0-9]{1,9})"
_PART = re.compile(f"{_NUMBER}(?:-{_NUMBER}(?::{_NUMBER})?)?")


class Array(NamedTuple):
    """An array's jobs."""

    # Ascending.
    indexes: list[int]
    # 0 is any number.
    max_running: int


def parse(text: str) -> Array:
    def wrong(what: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"In the array {quoted(text)}, {what}.")

    if len(text) > MAX_LENGTH:
        raise wrong(f"there are more than {MAX_LENGTH:,} characters")
    listed, has_cap, cap = text.replace(" ", "").partition("%")
    if has_cap and not (re.fullmatch(_NUMBER, cap) and int(cap)):
        raise wrong("`%` takes how many run at once, such as 1-20%4")
    ranges = []
    for part in listed.split(","):
        if not (match := _PART.fullmatch(part)):
            raise wrong(f"{quoted(part)} is no index or range. Write it like 1-20, 0-15:4 or 1,5-7")
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first or not step:
            raise wrong(f"{part} has no index. Write the lower end first, and a step of at least 1")
        ranges.append(range(first, last + 1, step))
    if (count := sum(map(len, ranges))) > MAX_ARRAY_JOBS:
        raise wrong(f"there are {count:,} jobs, and an array has at most {MAX_ARRAY_JOBS:,}")
    return Array(sorted(set().union(*ranges)), int(cap or 0))
