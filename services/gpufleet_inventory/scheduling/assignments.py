"""The stored assignments: the work that shims are asked for, and that their reports do not show yet."""

import copy
import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpufleet.inventory.v1.assignment_pb2 import (
    DESIRED_STATE_STOPPED,
    OBSERVED_STATE_IN_DOUBT,
    OBSERVED_STATE_IN_FLIGHT,
    Assignment,
)
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.store.batching import Batcher
from gpufleet_inventory.store.receipts import Receipt
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_inventory.store.transactions import Change

_MAX_BATCH = 200


class Outcome(enum.Enum):
    """How the delivery of an assignment has ended."""

    NOT_SENT = enum.auto()
    # The shim has said no to an allocation, and will never make it.
    REFUSED = enum.auto()
    # The host's report shows whatever came of it.
    REPORTED = enum.auto()
    IN_DOUBT = enum.auto()


@dataclass(frozen=True)
class _Ending:
    assignment: Assignment
    outcome: Outcome


class Assignments:
    """Adds, stops and ends assignments."""

    def __init__(self, store: StateStore) -> None:
        self._store, self._inventory_id = store, store.replica.id
        self._by_name = store.records(Assignment)
        self._endings = Batcher(store, self._end, _MAX_BATCH)
        # The names of those that this inventory is delivering.
        self._delivering: set[str] = set()

    def all(self) -> list[Assignment]:
        return list(self._by_name.values())

    def get(self, name: str) -> Assignment | None:
        return self._by_name.get(name)

    def in_flight(self, project: str, instance_id: str = "") -> list[Assignment]:
        own = (one for one in self.all() if one.project == project and instance_id in ("", one.instance_id))
        return [one for one in own if one.observed_state == OBSERVED_STATE_IN_FLIGHT]

    async def add(self, assignments: Sequence[Assignment], receipts: Sequence[Receipt]) -> None:
        """Call it while holding the write lock, and call `end` for each of them later."""
        if assignments:
            for assignment in assignments:
                assignment.inventory_id = self._inventory_id
            await self._store.commit(Change(saved_records=assignments, receipts=receipts))
            self._delivering.update(assignment.name for assignment in assignments)

    async def end(self, outcomes: Iterable[tuple[Assignment, Outcome]]) -> None:
        endings = [_Ending(*pair) for pair in outcomes]
        try:
            # A dry run has stored none.
            if any(ending.assignment.name in self._delivering for ending in endings):
                await self._endings.submit(endings)
        finally:
            self._delivering.difference_update(ending.assignment.name for ending in endings)

    async def stop(self, project: str, instance_id: str, principal: Principal) -> None:
        """Has the deliveries of a project, or those to one host, broken off at whichever replica."""

        def running() -> list[Assignment]:
            return [
                one
                for one in self.in_flight(project, instance_id)
                if one.desired_state != DESIRED_STATE_STOPPED and principal.may_touch(one.user)
            ]

        if running():
            async with self._store.writing():
                await self._save([_with(one, desired_state=DESIRED_STATE_STOPPED) for one in running()])

    async def doubt_abandoned(self) -> None:
        """Marks as in doubt those that no inventory is delivering. A job's are always being delivered."""

        def abandoned(live_ids: set[str]) -> list[Assignment]:
            in_flight = (one for one in self.all() if one.observed_state == OBSERVED_STATE_IN_FLIGHT)
            return [
                one
                for one in in_flight
                if not one.job_id and one.name not in self._delivering and one.inventory_id not in live_ids
            ]

        if abandoned(set()):
            async with self._store.writing():
                others = {assignment.inventory_id for assignment in self.all()} - {self._inventory_id}
                gone = abandoned(await self._store.replica.live_among(others))
                await self._save([_with(one, observed_state=OBSERVED_STATE_IN_DOUBT) for one in gone])

    async def forget(self, assignments: Sequence[Assignment]) -> None:
        """Deletes them, but for an allocation that a repeat of its request has put in flight again."""
        if assignments:
            async with self._store.writing():
                stored = filter(None, (self.get(assignment.name) for assignment in assignments))
                if over := [
                    one for one in stored if one.project or one.observed_state == OBSERVED_STATE_IN_DOUBT
                ]:
                    await self._store.commit(Change(deleted_records=over))

    async def _save(self, assignments: Sequence[Assignment]) -> None:
        if assignments:
            await self._store.commit(Change(saved_records=assignments))

    async def _end(self, batch: Sequence[Sequence[_Ending]]) -> list[None]:
        saved, deleted, voided = [], [], []
        for ending in (ending for endings in batch for ending in endings):
            name, outcome = ending.assignment.name, ending.outcome
            # Another replica takes an assignment over when it gets a repeat of its request, and may send it.
            stored = self.get(name)
            is_own = stored is not None and stored.inventory_id == self._inventory_id
            if not ending.assignment.project and (
                outcome is Outcome.REFUSED or (outcome is Outcome.NOT_SENT and is_own)
            ):
                voided.append(name)
            if stored and is_own and outcome is Outcome.IN_DOUBT:
                saved.append(_with(stored, observed_state=OBSERVED_STATE_IN_DOUBT))
            elif stored and is_own:
                deleted.append(stored)
        if saved or deleted or voided:
            await self._store.commit(
                Change(saved_records=saved, deleted_records=deleted, voided_receipts=voided)
            )
        return [None] * len(batch)


def _with(assignment: Assignment, **fields: int) -> Assignment:
    changed = copy.deepcopy(assignment)
    for name, value in fields.items():
        setattr(changed, name, value)
    return changed
