"""Keeps a problem that comes and goes, such as a slowdown, from changing the host's health each time."""

import time
from collections.abc import Hashable
from dataclasses import dataclass

from gpufleet.common.v1.problem_pb2 import Problem

STEADY_SECONDS = 10.0
# A problem that returns within this time must then be absent for this long before it clears.
RELAPSE_SECONDS = 600.0


@dataclass
class _Verdict:
    problem: Problem | None
    since: float = float("-inf")
    is_relapse: bool = False
    # Since when every detection has seen the opposite.
    contradicted_since: float | None = None


class Debouncer:
    """Accepts the first observation of a subject at once, and a later change only after it has lasted."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, _Verdict] = {}

    def observe(self, subject: Hashable, seen: Problem | None) -> None:
        verdict, now = self._verdicts.setdefault(subject, _Verdict(seen)), time.monotonic()
        if (seen is None) == (verdict.problem is None):
            verdict.problem, verdict.contradicted_since = seen, None
        elif verdict.contradicted_since is None:
            verdict.contradicted_since = now
        elif now - verdict.contradicted_since >= (RELAPSE_SECONDS if verdict.is_relapse else STEADY_SECONDS):
            is_relapse = seen is not None and now - verdict.since < RELAPSE_SECONDS
            self._verdicts[subject] = _Verdict(seen, now, is_relapse)

    def problem(self, subject: Hashable) -> Problem | None:
        return self._verdicts[subject].problem if subject in self._verdicts else None
