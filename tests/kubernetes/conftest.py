import contextlib

import pytest

from tests.support.fleets import Fleets
from tests.support.kubernetes_jobs import JobCluster


@pytest.fixture(autouse=True)
def no_default_cluster(monkeypatch, tmp_path):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-default-kubeconfig"))


@pytest.fixture
def fleets(inventory, monkeypatch):
    monkeypatch.setattr("gpufleet_kubernetes.mirror.LONGEST_RETRY_SECONDS", 0.3)
    monkeypatch.setattr("gpufleet_inventory.fleets.cluster_nodes.BATCH_PAUSE_SECONDS", 0.01)
    return Fleets(inventory)


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    with contextlib.closing(JobCluster(tmp_path_factory.mktemp("cluster"))) as started:
        started.start()
        yield started


@pytest.fixture
def job_cluster(control_plane, monkeypatch):
    """With no nodes and no jobs."""
    monkeypatch.setattr("gpufleet_kubernetes.mirror.LONGEST_RETRY_SECONDS", 0.3)
    monkeypatch.setattr("gpufleet_kubernetes.jobs.follower._TICK_SECONDS", 0.1)
    monkeypatch.setattr("gpufleet_kubernetes.jobs.follower.UNCLAIMED_SECONDS", 0)
    monkeypatch.setattr("gpufleet_kubernetes.jobs.pod_logs.POLL_SECONDS", 0.05)
    control_plane.clear()
    return control_plane
