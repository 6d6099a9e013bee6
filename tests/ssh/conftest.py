import pytest

from tests.support.sshd import servers


@pytest.fixture
def sshd(tmp_path):
    with servers(tmp_path) as start:
        yield start
