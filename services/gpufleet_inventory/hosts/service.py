"""Implements InventoryService, which lists, watches, adds and removes instances."""

import asyncio
from collections.abc import AsyncIterator

from gpufleet.inventory.v1 import inventory_service_pb2 as api
from gpufleet_inventory.auth.authority import Authority
from gpufleet_inventory.auth.intents import Intents
from gpufleet_inventory.hosts.adoption import Adoption
from gpufleet_inventory.hosts.dialing import Dialer, Route
from gpufleet_inventory.hosts.queries import Queries
from gpufleet_inventory.hosts.registry import Registry
from gpufleet_inventory.store.event_kinds import Kind
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_rpc.handlers import Reply


class Inventory:
    """The gRPC servicer of InventoryService."""

    def __init__(
        self,
        store: StateStore,
        registry: Registry,
        authority: Authority,
        dialer: Dialer,
        intents: Intents,
        adoption: Adoption,
    ) -> None:
        self._cache = store.cache
        self._queries = Queries(store.cache)
        self._intents = intents
        self._registry = registry
        self._authority = authority
        self._dialer = dialer
        self._adoption = adoption

    async def ListInstances(self, request: api.ListInstancesRequest) -> Reply:
        return await self._queries.list_page(request)

    async def GetInstance(self, request: api.GetInstanceRequest) -> Reply:
        return api.GetInstanceResponse(instance=self._cache.find(request.name))

    def WatchInstances(self, request: api.WatchInstancesRequest) -> AsyncIterator[Reply]:
        return self._queries.watch(request)

    async def AddInstance(self, request: api.AddInstanceRequest) -> Reply:
        return await self._registry.add(request)

    async def JoinInstance(self, request: api.JoinInstanceRequest) -> Reply:
        return await self._registry.join(request)

    async def AutoJoinInstance(self, request: api.AutoJoinInstanceRequest) -> Reply:
        return await self._registry.auto_join(request)

    async def GetPublicKeys(self, _request: object) -> Reply:
        tunnel_key = await asyncio.to_thread(self._dialer.tunnel_public_key)
        return api.GetPublicKeysResponse(
            authority_certificate=self._authority.pem.decode(), tunnel_key=tunnel_key
        )

    async def RemoveInstance(self, request: api.RemoveInstanceRequest) -> Reply:
        return await self._registry.remove(request)

    async def AcceptInstanceChanges(self, request: api.AcceptInstanceChangesRequest) -> Reply:
        instance = self._cache.find(request.name)
        async with (
            self._dialer.connect(Route.to(instance)) as shim,
            self._intents.during(instance.id, Kind.GPU_REMOVED),
        ):
            forgotten = await shim.accept_changes(request.request_id)
        return api.AcceptInstanceChangesResponse(accelerator_ids=forgotten)

    async def AdoptInstance(self, request: api.AdoptInstanceRequest) -> Reply:
        return api.AdoptInstanceResponse(projects=await self._adoption.adopt(request))
