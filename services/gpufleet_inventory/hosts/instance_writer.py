"""Stores the requests that add, join and remove instances, many in one transaction."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.store.batching import Batcher
from gpufleet_inventory.store.receipts import Receipt
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_inventory.store.transactions import Change
from gpufleet_rpc import logs, request_ids
from gpufleet_rpc.handlers import Reply

# So that reads go on while a whole fleet is added.
MAX_BATCH = 500

log = logs.logger("inventory")


class Action(enum.Enum):
    """What happens to an instance, in the log's words."""

    ADDED = "instance added"
    JOINED_AGAIN = "instance joined again"
    REMOVED = "instance removed"


@dataclass(frozen=True)
class Decision:
    """What one request does to one instance, and its reply."""

    action: Action
    instance: Instance
    reply: Message


IsTaken = Callable[[str], bool]
# Reads the cache under the write lock, and raises to refuse. It may run twice, so it changes nothing.
# Its argument also knows the names that the same transaction gives out.
Decide = Callable[[IsTaken], Decision]


@dataclass
class _Write:
    request: Any
    decide: Decide
    actor: str
    # The bytes are the first reply to the same request id.
    result: Decision | bytes | Exception | None = None


class InstanceWriter:
    """Commits concurrent requests together, with the results that they would have had one by one."""

    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._batcher = Batcher(store, self._write_batch, MAX_BATCH)

    async def once(self, request: Any, principal: Principal, decide: Decide) -> Reply:
        """Stores the decision, unless the request's id has a reply already."""
        request_ids.check(request.request_id)
        result = await self._batcher.submit(_Write(request, decide, principal.token_name))
        if isinstance(result, bytes):
            return result
        log.info(result.action.value, instance=result.instance.name, address=result.instance.address)
        return result.reply

    async def _write_batch(self, writes: Sequence[_Write]) -> list[Decision | bytes | Exception]:
        while waiting := [write for write in writes if write.result is None]:
            try:
                await self._commit_independent(waiting)
            except Exception as error:
                # Those of an earlier transaction are stored, and keep their replies.
                for write in waiting:
                    write.result = error
        return [write.result for write in writes if write.result is not None]

    async def _commit_independent(self, writes: Sequence[_Write]) -> None:
        """A write that overlaps an earlier one gets no result. It is decided again once that is stored."""
        claimed: set[tuple[str, str]] = set()
        accepted: list[tuple[_Write, Decision]] = []

        def is_taken(name: str) -> bool:
            return ("name", name) in claimed or self._store.cache.is_taken(name)

        earlier_replies = await self._store.earlier_replies([write.request for write in writes])
        for write, earlier in zip(writes, earlier_replies, strict=True):
            result: Decision | bytes | Exception
            try:
                result = write.decide(is_taken) if earlier is None else earlier
            except Exception as refusal:
                result = refusal
            if isinstance(result, Decision):
                if not claimed.isdisjoint(claims := _claims(write, result.instance)):
                    continue
                claimed |= claims
                accepted.append((write, result))
            write.result = result
        if accepted:
            await self._store.commit(_change(accepted))


def _claims(write: _Write, instance: Instance) -> set[tuple[str, str]]:
    """What no two writes of one transaction may share."""
    values = {
        "request id": write.request.request_id,
        "id": instance.id,
        "name": instance.name,
        "address": instance.address,
        "shim id": instance.shim_id,
        "key": instance.certificate.name,
    }
    return {(kind, value) for kind, value in values.items() if value}


def _change(accepted: Sequence[tuple[_Write, Decision]]) -> Change:
    def instances(action: Action) -> list[Instance]:
        return [decision.instance for _, decision in accepted if decision.action == action]

    return Change(
        added=instances(Action.ADDED),
        updated=instances(Action.JOINED_AGAIN),
        removed_ids=[instance.id for instance in instances(Action.REMOVED)],
        receipts=[Receipt(write.request, decision.reply) for write, decision in accepted],
        actors={decision.instance.id: write.actor for write, decision in accepted},
    )
