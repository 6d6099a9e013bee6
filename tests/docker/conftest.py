import pytest

from gpufleet_rpc import channels
from gpufleet_rpc.addresses import UnixAddress
from gpufleet_sim.nvidia import add_nvidia
from tests.support.containers import Caller
from tests.support.docker import private_engine


@pytest.fixture(scope="session")
def shared_engine():
    with private_engine() as running:
        yield running


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    shared_engine.set_hook()
    shared_engine.clear()


@pytest.fixture
def host(tree):
    tree.add_host("gpu-1")
    add_nvidia(tree, count=4)
    return tree


@pytest.fixture
def start_shim(services, monkeypatch):
    monkeypatch.setattr("gpufleet_shim.projects.rollout.TRIAL_SECONDS", 0.05)
    monkeypatch.setattr("gpufleet_shim.runtimes.docker.watching.LONGEST_RETRY_SECONDS", 0.1)
    monkeypatch.setattr("gpufleet_shim.projects.restarting.FIRST_PAUSE_SECONDS", 0.1)

    async def start(tree, docker_host, refresh=60):
        running = await services.shim(tree, refresh=refresh, docker_host=docker_host)
        socket = channels.connect(UnixAddress(running.state_dir / "shim.sock"))
        caller = Caller(await running.stack.enter_async_context(socket))
        caller.stop, caller.state_dir = running.stop, running.state_dir
        return caller

    return start


@pytest.fixture
async def shim(start_shim, host, engine):
    return await start_shim(host, engine.url)
