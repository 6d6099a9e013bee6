import pytest

from tests.support.compose_files import Folder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "stack").mkdir()
    monkeypatch.chdir(tmp_path / "stack")
    return Folder(tmp_path / "stack")
