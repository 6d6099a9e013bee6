"""Which token asked for a change. A shim makes it, and the inventory learns of it from a later report."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gpufleet_inventory.events.kinds import Kind
from gpufleet_rpc.errors import DeadlineExceededError, GpufleetError

# How long after its request a report may still bring the change.
LINGER_SECONDS = 30.0

# The name of the token of the request that is being served.
caller: ContextVar[str] = ContextVar("caller", default="")


class Intents:
    """A subject is an allocation's id, a project's name, or else an instance's id."""

    def __init__(self) -> None:
        self._open: list[tuple[str, tuple[Kind, ...], str]] = []
        # The token's name and the request's end, oldest first.
        self._ended: dict[tuple[str, str], tuple[str, float]] = {}

    @contextmanager
    def during(self, subject: str, *kinds: Kind) -> Iterator[None]:
        intent, was_refused = (subject, kinds, caller.get()), False
        self._open.append(intent)
        try:
            yield
        except GpufleetError as error:
            was_refused = not isinstance(error, DeadlineExceededError)
            raise
        finally:
            self._open.remove(intent)
            self._forget_old()
            for kind in () if was_refused else kinds:
                self._ended.pop((subject, kind), None)
                self._ended[subject, kind] = (intent[2], time.monotonic())

    def token_behind(self, subject: str, kind: str) -> str:
        self._forget_old()
        asking = (name for about, kinds, name in self._open if about == subject and kind in kinds)
        return next(asking, "") or self._ended.get((subject, kind), ("", 0))[0]

    def _forget_old(self) -> None:
        cutoff = time.monotonic() - LINGER_SECONDS
        while self._ended and self._ended[oldest := next(iter(self._ended))][1] < cutoff:
            del self._ended[oldest]
