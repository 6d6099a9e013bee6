"""Implements EventService, which lists and streams the fleet's events."""

import itertools
import re
from collections.abc import AsyncIterator

from gpufleet.inventory.v1 import event_service_pb2 as api
from gpufleet.inventory.v1.event_service_pb2 import Event
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.events.history import History
from gpufleet_inventory.store import event_log
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_rpc import paging
from gpufleet_rpc.errors import InvalidArgumentError, NotFoundError, quoted
from gpufleet_rpc.handlers import Reply
from gpufleet_rpc.paging import MAX_PAGE_BYTES

_NUMBER = "[0-9]{1,18}"
_LATEST_NS = 2**63 - 1


class Events:
    """The gRPC servicer of EventService."""

    def __init__(self, cache: InstanceCache, history: History) -> None:
        self._cache = cache
        self._history = history

    async def ListEvents(self, request: api.ListEventsRequest, _principal: Principal) -> Reply:
        size, last = paging.size(request), self._history.sequence
        below = paging.position(request) or str(last + 1)
        if not re.fullmatch(_NUMBER, below):
            raise InvalidArgumentError("page_token is not the next_page_token of an earlier page.")
        ids = await self._ids(request.instance)
        if request.instance and not ids:
            raise NotFoundError(
                f"No host named {quoted(request.instance)} is in the fleet or its history. "
                "`gpufleet fleet` lists them."
            )
        since_ns = min(request.since_time.seconds * 10**9 + request.since_time.nanos, _LATEST_NS)
        found = await self._history.run(
            lambda db: event_log.newest(
                db, below=int(below), since_ns=since_ns, instance_ids=ids, limit=size + 1
            )
        )
        page = _fitting(found[:size])
        return api.ListEventsResponse(
            events=page,
            next_page_token=paging.token(str(page[-1].sequence)) if len(page) < len(found) else "",
            resume_token=self._token(last),
        )

    async def WatchEvents(
        self, request: api.WatchEventsRequest, _principal: Principal
    ) -> AsyncIterator[Reply]:
        place = re.fullmatch(rf"{self._history.id:x}\.({_NUMBER})", request.resume_token)
        resumed = int(place[1]) if place and int(place[1]) <= self._history.sequence else None
        seen = self._history.sequence if resumed is None else resumed
        ids = await self._ids(request.instance)
        is_lost = bool(request.resume_token) and resumed is None
        yield api.WatchEventsResponse(resume_token=self._token(seen), gap=is_lost)
        while True:
            step = await self._history.after(seen)
            ids |= {event.instance_id for event in step.events if event.instance == request.instance}
            wanted = [event for event in step.events if not request.instance or event.instance_id in ids]
            events = _fitting(wanted)
            seen = step.sequence if len(events) == len(wanted) else events[-1].sequence
            if events or step.has_gap:
                yield api.WatchEventsResponse(events=events, resume_token=self._token(seen), gap=step.has_gap)

    async def _ids(self, name: str) -> set[str]:
        if not name:
            return set()
        present = {self._cache.find(name).id} if self._cache.is_taken(name) else set()
        return present | await self._history.run(lambda session: event_log.ids_named(session, name))

    def _token(self, sequence: int) -> str:
        return f"{self._history.id:x}.{sequence}"


def _fitting(events: list[Event]) -> list[Event]:
    """As many of the first as one reply can hold."""
    totals = itertools.accumulate(event.ByteSize() for event in events)
    return [event for event, total in zip(events, totals, strict=True) if total <= MAX_PAGE_BYTES]
