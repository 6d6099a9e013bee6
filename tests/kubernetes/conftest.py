import pytest

from gpufleet.inventory.v1 import fleet_service_pb2 as api
from gpufleet.inventory.v1.fleet_service_pb2_grpc import FleetServiceStub
from gpufleet.inventory.v1.kubernetes_pb2 import KubernetesCluster


@pytest.fixture(autouse=True)
def no_default_cluster(monkeypatch, tmp_path):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-default-kubeconfig"))


@pytest.fixture
def fleets(inventory, monkeypatch):
    monkeypatch.setattr("gpufleet_kubernetes.mirror.LONGEST_RETRY_SECONDS", 0.3)
    monkeypatch.setattr("gpufleet_inventory.fleets.cluster_nodes.BATCH_PAUSE_SECONDS", 0.01)
    return Fleets(inventory)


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
