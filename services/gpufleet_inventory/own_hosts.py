"""Follows just those shims that are in this replica's shares."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Iterable

from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_PENDING, Instance
from gpufleet_inventory.dialing import Dialer
from gpufleet_inventory.following import Followers
from gpufleet_inventory.ledger import Ledger
from gpufleet_inventory.reports import Reports
from gpufleet_inventory.storage.store import Change
from gpufleet_rpc import lifecycle


class OwnHosts:
    def __init__(self, ledger: Ledger, dialer: Dialer) -> None:
        self._ledger = ledger
        self._reports = Reports(ledger)
        self._followers = Followers(dialer, self._reports.observe)
        self._followed: set[str] = set()

    @contextlib.asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        self._start(self._ledger.view)
        try:
            async with lifecycle.in_background(self._reports.keep_storing()):
                with self._ledger.listening(self._take_in, self._follow_own):
                    yield
        finally:
            await self._followers.stop_all()

    async def _take_in(self, change: Change) -> None:
        # One that has joined again may have another address or key.
        joined_again = [each.id for each in change.updated if each.status == INSTANCE_STATUS_PENDING]
        await self._stop([*change.removed_ids, *joined_again])
        self._start([*change.added, *change.updated])

    async def _follow_own(self) -> None:
        await self._stop([each for each in self._followed if not self._ledger.replica.covers(each)])
        self._start(self._ledger.view)

    def _start(self, instances: Iterable[Instance]) -> None:
        for each in instances:
            if each.id not in self._followed and each.address and self._ledger.replica.covers(each.id):
                self._followed.add(each.id)
                self._followers.start(each)

    async def _stop(self, instance_ids: Collection[str]) -> None:
        if instance_ids:
            followed = self._followed.intersection(instance_ids)
            self._followed -= followed
            await asyncio.gather(*map(self._followers.stop, followed))
            self._reports.discard(instance_ids)
