"""Limits each caller's request rate and open streams, so that a runaway client harms no other."""

import math
import re
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import grpc

from gpufleet_rpc import errors

REQUEST_BURST = 30_000
REQUESTS_PER_SECOND = 500
MAX_STREAMS = 1000
# Addresses are easily had, where tokens come from an admin.
MAX_STREAMS_WITHOUT_TOKEN = 4000
# How long a watcher may take nothing before it is dropped.
STALLED_SECONDS = 60
MAX_REMEMBERED_CALLERS = 4096
# Marks a refusal by a limit, as RESOURCE_EXHAUSTED alone says that too few GPUs are idle.
RETRY_AFTER = "retry-after"
# The gateway's users all come over its one connection.
FORWARDED_FOR = "x-forwarded-for"
_STREAM_RETRY_SECONDS = 5
_TOO_LARGE = re.compile(r"(?:(SERVER)|CLIENT): Received message larger than max \(\d+ vs\. (\d+)\)")


class Caller(NamedTuple):
    """The token and the address by which a client is identified for rate limits."""

    token_name: str
    address: str

    def __str__(self) -> str:
        if self.token_name:
            return f"The token {self.token_name}"
        return f"The address {errors.quoted(self.address)}, without a token,"


class RequestRate:
    """A rate limiter with a token bucket for each sender.

    A bucket is kept as the time at which it is full again.
    """

    def __init__(self, burst: int, per_second: float) -> None:
        self._burst = burst
        self._per_second = per_second
        # The one that asked longest ago comes first.
        self._full_at: OrderedDict[Hashable, float] = OrderedDict()

    def count(self, sender: Hashable) -> None:
        """Raises if the sender is past the limit. A refused request uses nothing up."""
        now = time.monotonic()
        self._forget_rested(now)
        full_at = self._full_at[sender] = max(self._full_at.pop(sender, now), now)
        if len(self._full_at) > MAX_REMEMBERED_CALLERS:
            self._full_at.popitem(last=False)
        too_early_by = full_at - now - (self._burst - 1) / self._per_second
        if too_early_by > 0:
            raise errors.TooManyRequestsError(
                f"Too many requests: the limit is {self._burst:,} in a burst, and then "
                f"{self._per_second:,} a second. Slow down, or use a watch.",
                math.ceil(too_early_by),
            )
        self._full_at[sender] = full_at + 1 / self._per_second

    def _forget_rested(self, now: float) -> None:
        """A full bucket is the same as none, and each new connection is a new sender."""
        while self._full_at and next(iter(self._full_at.values())) <= now:
            self._full_at.popitem(last=False)


class OpenStreams:
    """Limits how many streams each caller holds open.

    Each method is counted separately, so that leaked watches block no deploy and no health check.
    """

    def __init__(self) -> None:
        self._open: Counter[tuple[str, Caller | None]] = Counter()

    @contextmanager
    def holding(self, method: str, caller: Caller) -> Iterator[None]:
        own = Caller(caller.token_name, "") if caller.token_name else caller
        limits: dict[Caller | None, int] = {own: MAX_STREAMS}
        limits |= {} if caller.token_name else {None: MAX_STREAMS_WITHOUT_TOKEN}
        for holder, limit in limits.items():
            if self._open[method, holder] >= limit:
                who = f"{holder} has" if holder else "Callers without a token have"
                raise errors.TooManyRequestsError(
                    f"Too many open streams. {who} reached the limit of {limit:,} for {method}. Close some.",
                    _STREAM_RETRY_SECONDS,
                )
        keys = [(method, holder) for holder in limits]
        self._open.update(keys)
        try:
            yield
        finally:
            for key in keys:
                self._open[key] -= 1
                if not self._open[key]:
                    del self._open[key]


def passed(failure: grpc.RpcError, details: str, peer: str) -> errors.GpufleetError | None:
    """The limit that a call ran into, if it did."""
    if failure.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
        return None
    if too_large := _TOO_LARGE.search(details):
        limit = f"larger than the limit of {int(too_large[2]) / 2**20:g} MiB"
        if too_large[1]:
            return errors.InvalidArgumentError(f"The request to {peer} is {limit}.")
        return errors.FailedPreconditionError(f"The reply of {peer} is {limit}.")
    trailers: Any = failure.trailing_metadata() or ()
    seconds = next((value for key, value in trailers if key == RETRY_AFTER), "")
    if re.fullmatch(r"[0-9]{1,9}", str(seconds)):
        return errors.TooManyRequestsError(details, int(seconds))
    return None
