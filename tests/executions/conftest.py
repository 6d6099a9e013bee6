import contextlib

import pytest

from gpufleet_sim.nvidia import add_nvidia
from tests.support.executions import JobHost


@pytest.fixture
async def start_host(services, tree):
    tree.add_host("gpu-1")
    add_nvidia(tree, count=4)
    async with contextlib.AsyncExitStack() as stack:
        yield lambda root=tree, **options: stack.enter_async_context(JobHost(services, root, **options))


@pytest.fixture
async def host(start_host):
    return await start_host()
