import contextlib
import itertools

import pytest

from tests.support.sshd import Sshd


@pytest.fixture
def sshd(tmp_path):
    """Starts servers."""
    folders = (tmp_path / f"server-{number}" for number in itertools.count())
    with contextlib.ExitStack() as stack:
        yield lambda *given, **variables: stack.enter_context(
            contextlib.closing(Sshd(next(folders), *given, **variables))
        )
