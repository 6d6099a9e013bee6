"""Images that need a CUDA version, and a record of their pulls."""

import pytest

NEEDS = ("ENV NVIDIA_REQUIRE_CUDA=cuda>=12.8", "ENV PASSWORD=hunter2")
IDLE = "command: [sleep, '600'], stop_signal: SIGKILL, network_mode: host"


@pytest.fixture
def pulls(monkeypatch):
    """Stands in for a registry, which the engines cannot reach: every image is `cuda`."""
    pulled = []

    async def pull(engine, image, _platform, _login):
        pulled.append(image)
        await engine.call("POST", "/images/cuda/tag", repo=image)
        yield {}

    monkeypatch.setattr("gpufleet_docker.engine.Engine.pull", pull)
    return pulled
