import contextlib

import pytest

from tests.support.deployments import Site


@pytest.fixture
def site(tmp_path, postgres):
    with contextlib.closing(Site(tmp_path, postgres)) as opened:
        yield opened
