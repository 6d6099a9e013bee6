import pytest

from tests.support import releases
from tests.support.projects import engines as engines


@pytest.fixture(scope="session", params=releases.COMMITS)
def old(request, tmp_path_factory):
    """Each release, from git history."""
    return releases.check_out(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture
def fleet(shell, engines):
    fleet = releases.MixedFleet(shell, engines)
    try:
        yield fleet
        for name in list(fleet.services):
            fleet.stop(name)
    finally:
        shell.close()
        for engine in engines.values():
            engine.clear()
