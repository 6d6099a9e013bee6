import contextlib

import pytest

from gpufleet_sim.nvidia import add_nvidia
from tests.support.docker import private_engine
from tests.support.executions import JobHost


@pytest.fixture(scope="session")
def shared_engine():
    with private_engine() as running:
        yield running


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    shared_engine.clear()


@pytest.fixture
async def start_host(services, tree):
    tree.add_host("gpu-1")
    add_nvidia(tree, count=4)
    async with contextlib.AsyncExitStack() as stack:
        yield lambda root=tree, **options: stack.enter_async_context(JobHost(services, root, **options))


@pytest.fixture
async def host(start_host):
    return await start_host()
