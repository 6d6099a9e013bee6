"""Attributes a change to the token that requested it.

A shim makes the change, and the inventory learns of it from a later report.
"""

import os
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import astuple, dataclass
from typing import Any

from gpufleet_inventory.store.event_kinds import Kind
from gpufleet_inventory.store.replica import Replica
from gpufleet_rpc.errors import DeadlineExceededError, GpufleetError

# How long after its request a report may still bring the change.
LINGER_SECONDS = 30.0
# A replica that dies never tells that its requests have ended.
_LONGEST_REQUEST_SECONDS = 3600.0

# The name of the token of the request that is being served.
caller: ContextVar[str] = ContextVar("caller", default="")


@dataclass(frozen=True)
class _Intent:
    subject: str
    kinds: Sequence[str]
    token_name: str


class Intents:
    """Remembers which token has recently asked for a change to each subject.

    A subject is an allocation's id, a project's name, or else an instance's id.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        # By id, each with its start, oldest first.
        self._open: dict[str, tuple[_Intent, float]] = {}
        # The token's name and the request's end, oldest first.
        self._ended: dict[tuple[str, str], tuple[str, float]] = {}
        # The report comes to the replica that follows the host.
        replica.on_message["intent"] = lambda message: self._begin(message[0], _Intent(*message[1:]))
        replica.on_message["intent ended"] = lambda message: self._end(*message)

    @asynccontextmanager
    async def during(self, subject: str, *kinds: Kind) -> AsyncIterator[None]:
        intent_id, intent, was_refused = os.urandom(8).hex(), _Intent(subject, kinds, caller.get()), False
        self._begin(intent_id, intent)
        try:
            await self._replica.tell("intent", [intent_id, *astuple(intent)])
            yield
        except GpufleetError as error:
            was_refused = not isinstance(error, DeadlineExceededError)
            raise
        finally:
            self._end(intent_id, was_refused)
            await self._replica.tell("intent ended", [intent_id, was_refused])

    def token_behind(self, subject: str, kind: str) -> str:
        self._forget_old()
        asking = (e.token_name for e, _ in self._open.values() if e.subject == subject and kind in e.kinds)
        return next(asking, "") or self._ended.get((subject, kind), ("", 0))[0]

    def _begin(self, intent_id: str, intent: _Intent) -> None:
        self._forget_old()
        self._open[intent_id] = intent, time.monotonic()

    def _end(self, intent_id: str, was_refused: bool) -> None:
        intent, _ = self._open.pop(intent_id, (None, 0))
        if intent and not was_refused:
            for kind in intent.kinds:
                self._ended.pop((intent.subject, kind), None)
                self._ended[intent.subject, kind] = (intent.token_name, time.monotonic())

    def _forget_old(self) -> None:
        _forget(self._open, _LONGEST_REQUEST_SECONDS)
        _forget(self._ended, LINGER_SECONDS)


def _forget(timed: dict[Any, tuple[Any, float]], seconds: float) -> None:
    cutoff = time.monotonic() - seconds
    while timed and timed[oldest := next(iter(timed))][1] < cutoff:
        del timed[oldest]
