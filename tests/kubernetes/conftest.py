import pytest

from tests.support.fleets import Fleets


@pytest.fixture(autouse=True)
def no_default_cluster(monkeypatch, tmp_path):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-default-kubeconfig"))


@pytest.fixture
def fleets(inventory, monkeypatch):
    monkeypatch.setattr("gpufleet_kubernetes.mirror.LONGEST_RETRY_SECONDS", 0.3)
    monkeypatch.setattr("gpufleet_inventory.fleets.cluster_nodes.BATCH_PAUSE_SECONDS", 0.01)
    return Fleets(inventory)
