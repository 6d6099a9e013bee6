import contextlib

import pytest

from gpufleet_rpc import channels
from gpufleet_rpc.addresses import UnixAddress
from tests.support import docker, needs
from tests.support.builds import Builds
from tests.support.containers import Caller


@pytest.fixture(scope="module")
def build_engines():
    """By kind, each started when it is first needed."""
    with contextlib.ExitStack() as stack:

        class Engines(dict):
            def __missing__(self, kind):
                self[kind] = stack.enter_context(docker.private_engine(kind=kind))
                return self[kind]

        yield Engines()


@pytest.fixture
def tools():
    """The host's engine and client. A test that depends on them has this as a parameter."""
    return "docker"


@pytest.fixture
def engine(build_engines, tools, monkeypatch):
    kind, _, has_newest_client = tools.partition("+")
    if has_newest_client and not docker.BUILDX.is_dir():
        needs.missing("buildx: run `make tools`")
    running = build_engines[kind]
    running.allow_builds(monkeypatch, list(docker.BUILDX.glob("bin/docker*")) if has_newest_client else None)
    yield running
    running.clear()
    running.api("POST", "/build/prune", all=1)
    for image in running.api("GET", "/images/json"):
        if docker.BUSYBOX not in (image["RepoTags"] or ()):
            with contextlib.suppress(docker.EngineError):
                running.api("DELETE", f"/images/{image['Id']}", force=1)


@pytest.fixture
async def builds(services, tree, engine, tmp_path, monkeypatch):
    monkeypatch.setattr("gpufleet_shim.projects.rollout.TRIAL_SECONDS", 0.05)
    tree.add_host("host-1")
    running = await services.shim(tree, refresh=60, docker_host=engine.url)
    socket = channels.connect(UnixAddress(running.state_dir / "shim.sock"))
    shim = Caller(await running.stack.enter_async_context(socket))
    shim.state_dir = running.state_dir
    return Builds(shim, engine, tmp_path)
