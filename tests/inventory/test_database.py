import sqlite3
import stat
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlmodel import SQLModel

from gpufleet_inventory import database
from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError
from tests.support.services import info_of, refused
from tests.support.waiting import eventually


def execute(path, statement):
    with closing(sqlite3.connect(path, timeout=30)) as connection, connection:
        connection.execute(statement)


def assert_refused_and_untouched(path, words):
    before = path.read_bytes()
    with pytest.raises(FailedPreconditionError, match=words), database.opened(path):
        pass
    assert path.read_bytes() == before


def test_the_migrations_make_the_tables_that_the_code_expects(tmp_path):
    with database.opened(tmp_path / "db") as engine, engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), SQLModel.metadata) == []
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
    assert SQLModel.metadata.tables


def test_a_database_from_a_newer_release_is_left_alone(tmp_path):
    with database.opened(tmp_path / "db"):
        pass
    execute(tmp_path / "db", "UPDATE alembic_version SET version_num = '9999'")
    assert_refused_and_untouched(tmp_path / "db", "newer release")


def test_another_programs_database_is_left_alone(tmp_path):
    execute(tmp_path / "db", "CREATE TABLE photos (name)")
    assert_refused_and_untouched(tmp_path / "db", "not gpufleet's")


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (tmp_path / "db").write_text("a diary " * 100)
    assert_refused_and_untouched(tmp_path / "db", "not a database")


def test_a_database_serves_one_inventory(tmp_path):
    with database.opened(tmp_path / "db"):
        assert_refused_and_untouched(tmp_path / "db", "Another inventory")


@pytest.mark.parametrize("url", ["fleet.db", "sqlite://", "mysql://me:hunter2@db/fleet", "a://b:c"])
def test_a_bad_url_is_refused_and_not_repeated(tmp_path, url):
    with pytest.raises(InvalidArgumentError, match="such as sqlite:") as refusal:
        database.locate(url, tmp_path)
    assert "hunter2" not in str(refusal.value)


async def test_state_is_private_and_the_token_lasts(services, inventory):
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in inventory.state_dir.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}
    await inventory.stop()
    assert (await services.inventory()).token == inventory.token


async def test_what_cannot_be_stored_is_not_shown_and_is_stored_later(services, inventory, capsys):
    peer, path = await services.peer("watch"), inventory.state_dir / "inventory.db"
    await inventory.add(peer.address, "a")
    before = await inventory.when("a", lambda instance: instance.HasField("info"))
    execute(path, "CREATE TRIGGER full BEFORE UPDATE ON counter BEGIN SELECT RAISE(ABORT, 'disk full'); END")
    peer.report(info_of(driver="580.82.07"))
    await eventually(lambda: "could not be stored" in "".join(capsys.readouterr()))
    async with refused("UNAVAILABLE", "disk full"):
        await inventory.remove("a")
    assert await inventory.get("a") == before
    execute(path, "DROP TRIGGER full")
    await inventory.when("a", lambda instance: instance.gpu_driver.version == "580.82.07")
