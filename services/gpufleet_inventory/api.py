"""The inventory's gRPC service."""

from collections.abc import AsyncIterator

from google.protobuf.descriptor import ServiceDescriptor

from gpufleet.inventory.v1 import inventory_service_pb2 as api
from gpufleet_inventory import queries, shims
from gpufleet_inventory.registry import Registry
from gpufleet_rpc.addresses import parse_address
from gpufleet_rpc.handlers import Reply


def services(registry: Registry) -> dict[ServiceDescriptor, object]:
    return {api.DESCRIPTOR.services_by_name["InventoryService"]: Inventory(registry)}


class Inventory:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._view = registry.view

    async def ListInstances(self, request: api.ListInstancesRequest) -> Reply:
        return queries.list_page(self._view, request)

    async def GetInstance(self, request: api.GetInstanceRequest) -> Reply:
        return api.GetInstanceResponse(instance=self._view.find(request.name))

    def WatchInstances(self, request: api.WatchInstancesRequest) -> AsyncIterator[Reply]:
        return queries.watch(self._view, request)

    async def AddInstance(self, request: api.AddInstanceRequest) -> Reply:
        return await self._registry.add(request)

    async def RemoveInstance(self, request: api.RemoveInstanceRequest) -> Reply:
        return await self._registry.remove(request)

    async def AcceptInstanceChanges(self, request: api.AcceptInstanceChangesRequest) -> Reply:
        async with shims.connect(parse_address(self._view.find(request.name).address)) as shim:
            forgotten = await shim.accept_changes(request.request_id)
        return api.AcceptInstanceChangesResponse(accelerator_ids=forgotten)
