import contextlib

import pytest

from gpufleet_shim.runtimes.process.runtime import ProcessRuntime
from tests.support.plain_processes import Jobs


@pytest.fixture
async def jobs(tmp_path):
    async with contextlib.aclosing(Jobs(tmp_path)) as opened:
        yield opened


@pytest.fixture(params=["cgroups", "no cgroups"])
def any_jobs(request, jobs):
    """Jobs with the machine's cgroups, and as on a host where the shim can make none."""
    if request.param == "no cgroups":
        jobs.runtime = ProcessRuntime([])
    return jobs
