"""The inventory's OfferService."""

import asyncio

from gpufleet.inventory.v1.offer_service_pb2 import ListOffersRequest
from gpufleet_inventory import paging
from gpufleet_inventory.view import View
from gpufleet_offers import search
from gpufleet_offers.index import Index
from gpufleet_offers.spec import parse_demand
from gpufleet_rpc.handlers import Reply

_INSTANCES_A_TURN = 100


class Offers:
    """Its index is brought up to date when someone asks, so it costs nothing at rest."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._index = Index()
        self._revision = 0
        self._catching_up = asyncio.Lock()

    async def ListOffers(self, request: ListOffersRequest) -> Reply:
        demand = parse_demand(
            gpu=request.gpu,
            cpu=request.cpu,
            memory=request.memory,
            driver=request.driver,
            cuda=request.cuda,
            tolerations=request.tolerations,
        )
        after, size = paging.position(request), paging.size(request)
        reply, last = search.page(await self.index(), demand, fleet=request.fleet, after=after, size=size)
        reply.next_page_token = paging.token(last) if last else ""
        return reply

    async def index(self) -> Index:
        """Use it before the next `await`."""
        async with self._catching_up:
            await self._catch_up()
        return self._index

    async def _catch_up(self) -> None:
        removed = self._view.removed_after(self._revision)
        if removed is None:
            self._index, self._revision = Index(), 0
        for removed_id in removed or ():
            self._index.remove(removed_id)
        changed, revision = self._view.changed_after(self._revision), self._view.revision
        for number, entry in enumerate(changed, start=1):
            self._index.put(entry.instance.id, entry.instance)
            if number % _INSTANCES_A_TURN == 0:
                # The first call indexes the whole fleet, and must not hold up the inventory's other work.
                await asyncio.sleep(0)
        self._revision = revision
