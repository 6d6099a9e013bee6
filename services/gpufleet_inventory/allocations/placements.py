"""Which shim was asked for each allocation. A week of them can be many, so none is kept in memory."""

import time
from collections.abc import Callable

from sqlmodel import Session, col, delete, select

from gpufleet.inventory.v1.allocation_service_pb2 import Placement
from gpufleet_inventory.store.receipts import RECEIPT_SECONDS
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_inventory.store.tables import PlacementRow

_OLD_ONES_A_WRITE = 100


class Placements:
    def __init__(self, store: StateStore, may_be_held: Callable[[Placement], bool]) -> None:
        self._store = store
        self._may_be_held = may_be_held

    async def of_request(self, request_id: str) -> Placement | None:
        return await self._store.run(lambda session: _decode(session.get(PlacementRow, request_id)))

    async def of_allocation(self, allocation_id: str) -> Placement | None:
        # PostgreSQL cannot even compare such a text.
        if "\0" in allocation_id:
            return None
        query = select(PlacementRow).where(PlacementRow.allocation_id == allocation_id)
        return await self._store.run(lambda session: _decode(session.exec(query).first()))

    async def save(self, placement: Placement) -> Placement:
        """Another replica may be at work on the same request, and the placement stored first counts."""

        def save(session: Session) -> Placement:
            if earlier := _decode(session.get(PlacementRow, placement.name)):
                return earlier
            self._forget_old(session)
            session.add(_row(placement))
            return placement

        async with self._store.writing():
            return await self._store.run(save)

    async def forget(self, placement: Placement) -> None:
        statement = delete(PlacementRow).where(col(PlacementRow.allocation_id) == placement.allocation_id)
        async with self._store.writing():
            await self._store.run(lambda session: session.exec(statement))

    def _forget_old(self, session: Session) -> None:
        """It reads the cache from a thread, which nobody changes while the store's lock is held."""
        old = select(PlacementRow).where(PlacementRow.unix_time < int(time.time()) - RECEIPT_SECONDS)
        for row in session.exec(old.limit(_OLD_ONES_A_WRITE)).all():
            if self._may_be_held(placement := Placement.FromString(row.data)):
                placement.touch_time.GetCurrentTime()
                session.merge(_row(placement))
            else:
                session.delete(row)


def _row(placement: Placement) -> PlacementRow:
    return PlacementRow(
        request_id=placement.name,
        allocation_id=placement.allocation_id,
        unix_time=placement.touch_time.seconds,
        data=placement.SerializeToString(),
    )


def _decode(row: PlacementRow | None) -> Placement | None:
    return Placement.FromString(row.data) if row else None
