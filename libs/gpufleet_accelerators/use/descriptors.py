"""Searches /proc for open device nodes. It bypasses `Files`, or a capture would keep every open path."""

# A `Path` for each descriptor would cost more than the system call.
# ruff: noqa: PTH115, PTH208

import os
from collections.abc import Iterator

# At a few microseconds each, more would not fit the shim's CPU budget.
MAX_DESCRIPTORS = 50_000

# The device node, the pid and the descriptor's number.
Opening = tuple[str, int, int]


def scan(proc: str, nodes: tuple[str, ...]) -> list[Opening] | None:
    """None unless every descriptor of every process was seen."""
    found: list[Opening] = []
    try:
        for count, (pid, descriptor, target) in enumerate(_open_files(proc)):
            if count >= MAX_DESCRIPTORS:
                return None
            if target.endswith(nodes):
                found += [(node, int(pid), int(descriptor)) for node in nodes if target.endswith(node)]
    except OSError:
        return None
    return found


def _open_files(proc: str) -> Iterator[tuple[str, str, str]]:
    # Raises at once for an ordinary user, and where `hidepid` leaves other users' processes out.
    os.listdir(f"{proc}/1/fd")
    for pid in filter(str.isdecimal, os.listdir(proc)):
        try:
            descriptors = os.listdir(f"{proc}/{pid}/fd")
        except (FileNotFoundError, ProcessLookupError):
            continue
        for descriptor in descriptors:
            try:
                yield pid, descriptor, os.readlink(f"{proc}/{pid}/fd/{descriptor}")
            except (FileNotFoundError, ProcessLookupError):
                continue
