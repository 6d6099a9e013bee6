"""A caller of the inventory's fleet methods."""

from gpufleet.inventory.v1 import fleet_service_pb2 as api
from gpufleet.inventory.v1.fleet_service_pb2_grpc import FleetServiceStub
from gpufleet.inventory.v1.kubernetes_pb2 import KubernetesCluster


class Fleets:
    def __init__(self, inventory):
        self.stub, self._admin = FleetServiceStub(inventory.channel), inventory.admin

    async def apply(self, kubeconfig, name="cluster", request_id="", **settings):
        cluster = kubeconfig and KubernetesCluster(kubeconfig=str(kubeconfig), **settings)
        request = api.ApplyFleetRequest(name=name, kubernetes=cluster, request_id=request_id)
        return (await self.stub.ApplyFleet(request, metadata=self._admin)).fleet

    async def remove(self, name="cluster"):
        await self.stub.RemoveFleet(api.RemoveFleetRequest(name=name), metadata=self._admin)

    async def list(self):
        return list((await self.stub.ListFleets(api.ListFleetsRequest())).fleets)
