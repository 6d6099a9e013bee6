"""The one way to change anything: stored first, and then shown."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from google.protobuf.message import Message

from gpufleet.inventory.v1.fleet_service_pb2 import Fleet
from gpufleet_inventory.drivers_expected import Expectations
from gpufleet_inventory.events.history import History
from gpufleet_inventory.store import Change, Store
from gpufleet_inventory.view import View
from gpufleet_rpc import errors, logs, request_ids
from gpufleet_rpc.handlers import Reply

_Resource = TypeVar("_Resource", bound=Message)

log = logs.logger("inventory")


class Ledger:
    def __init__(self, store: Store) -> None:
        self.view = View(*store.load())
        self.history = History(store, self.view)
        # Held from reading the view until `commit` returns.
        self.writing = asyncio.Lock()
        self._store = store
        self.expectations = Expectations(self.records(Fleet).values())

    def records(self, kind: type[_Resource]) -> dict[str, _Resource]:
        """By name. It blocks, so it is for the start; whoever owns a kind keeps it in memory."""
        stored: list[Any] = self._store.records(kind)
        return {each.name: each for each in stored}

    async def once(self, request: Any, write: Callable[[], Awaitable[Message]]) -> Reply:
        """Runs a write under the lock, unless its request id has a reply already."""
        request_ids.check(request.request_id)
        async with self.writing:
            if request.request_id:
                earlier = await asyncio.to_thread(self._store.earlier_reply, request.request_id, request)
                if earlier is not None:
                    return earlier
            return await write()

    async def commit(self, change: Change) -> None:
        """Gives the change's instances their revisions. Nobody may alter them afterwards."""
        instances = [*change.added, *change.updated]
        for number, instance in enumerate(instances, self.view.revision + 1):
            instance.revision = number
        revision = self.view.revision + (len(instances) or bool(change.removed_ids))
        entry = self.history.entry_for(change)
        storing = asyncio.ensure_future(asyncio.to_thread(self._store.apply, change, revision, entry))
        try:
            # Even a cancelled caller must wait, or the view would miss what the database holds.
            await asyncio.shield(storing)
        except errors.UnavailableError as error:
            log.error("a change could not be stored", reason=str(error))
            raise
        finally:
            await asyncio.wait([storing])
            if not storing.exception() and revision != self.view.revision:
                self.view.advance(revision, instances, change.removed_ids)
                self.history.advance(entry)
