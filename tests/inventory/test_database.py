import stat

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlmodel import SQLModel

from gpufleet.inventory.v1.event_service_pb2 import ListEventsRequest
from gpufleet.inventory.v1.event_service_pb2_grpc import EventServiceStub
from gpufleet_inventory.store import database
from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError
from tests.support.databases import Database
from tests.support.ports import free_address
from tests.support.services import info_of, refused
from tests.support.waiting import eventually


def assert_refused_and_untouched(db, words):
    def contents():
        if db.is_sqlite:
            return db.location.read_bytes()
        return db.execute("SELECT relname, xmin::text FROM pg_class ORDER BY 1")

    before = contents()
    with pytest.raises(FailedPreconditionError, match=words), database.opened(db.location):
        pass
    assert contents() == before


def test_the_migrations_make_the_tables_that_the_code_expects(db):
    with database.opened(db.location) as engine, engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), SQLModel.metadata) == []
        assert not db.is_sqlite or connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
    assert SQLModel.metadata.tables


def test_a_database_from_a_newer_release_is_left_alone(db):
    with database.opened(db.location):
        db.execute("UPDATE alembic_version SET version_num = '9999'")
    assert_refused_and_untouched(db, "newer release")


def test_another_programs_database_is_left_alone(db, tmp_path):
    (tmp_path / "state").mkdir()
    db.execute("CREATE TABLE photos (name text)")
    assert_refused_and_untouched(db, "not gpufleet's")


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"",
        lambda _: b"a diary " * 100,
        lambda data: data[:9000],
        lambda data: data[:8192] + b"\xff" * 4096 + data[12288:],
    ],
)
def test_a_damaged_file_is_left_alone(tmp_path, damage):
    db = Database(None, tmp_path)
    with database.opened(db.location):
        pass
    db.location.write_bytes(damage(db.location.read_bytes()))
    assert_refused_and_untouched(db, "is damaged")


def test_an_empty_file_that_was_never_used_is_a_new_database(tmp_path):
    (tmp_path / "inventory.db").touch()
    with database.opened(tmp_path / "inventory.db"):
        assert Database(None, tmp_path).execute("SELECT * FROM instance") == []


@pytest.mark.parametrize("name", ["admin.token", "keys/ca.crt", "keys/ca.key"])
async def test_a_damaged_key_stops_the_start_and_is_left_alone(services, inventory, name):
    await inventory.stop()
    path = inventory.state_dir / name
    path.write_bytes(half := path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(FailedPreconditionError, match=f"{name} is damaged"):
        await services.inventory()
    assert path.read_bytes() == half


@pytest.mark.parametrize("name", ["server.pem", "client.pem"])
async def test_a_damaged_certificate_is_kept_and_made_anew(services, inventory, name):
    await inventory.stop()
    path = inventory.state_dir / "keys" / name
    path.write_bytes(cut := path.read_bytes()[:-60])
    await services.inventory()
    assert [each.read_bytes() for each in path.parent.glob(f"{name}.damaged-*")] == [cut]
    assert path.read_bytes().endswith(b"-----END PRIVATE KEY-----\n")


def test_an_sqlite_file_serves_one_inventory(tmp_path):
    with database.opened(tmp_path / "inventory.db"):
        assert_refused_and_untouched(Database(None, tmp_path), "Another inventory")


@pytest.mark.parametrize("url", ["postgres://me:hunter2@{}/fleet", "postgresql://{}/fleet?password=hunter2"])
def test_a_server_that_is_down_is_named_without_the_password(tmp_path, url):
    location = database.locate(url.format(address := free_address()), tmp_path)
    with (
        pytest.raises(FailedPreconditionError, match=f"{address}/fleet: .*refused") as refusal,
        database.opened(location),
    ):
        pass
    assert "hunter2" not in str(refusal.value)


def test_a_url_is_read_as_libpq_reads_it(postgres, tmp_path):
    url = postgres.new_database().replace("@", f"@{free_address()},")
    with database.opened(location := database.locate(url, tmp_path)):
        assert database.describe(location) == url
    assert database.locate("postgresql://%2Frun%2Fpg/fleet", tmp_path) == {
        "host": "/run/pg",
        "dbname": "fleet",
    }


def test_a_server_that_only_reads_serves_a_backup_and_no_inventory(postgres, tmp_path):
    db = Database(url := postgres.new_database(), tmp_path)
    with database.opened(db.location):
        db.execute(f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_read_only = on")
    with pytest.raises(FailedPreconditionError, match="read-only"), database.opened(db.location):
        pass
    with database.connected(db.location, only_reads=True) as engine, engine.connect() as connection:
        assert database.schema_of(connection, db.location)


async def test_a_name_that_no_database_can_hold_is_just_not_found(inventory):
    async with refused("NOT_FOUND"):
        await EventServiceStub(inventory.channel).ListEvents(ListEventsRequest(instance="a\0b"))


@pytest.mark.parametrize(
    "url",
    [
        *("fleet.db", "sqlite://", "mysql://me:hunter2@db/fleet", "a://b:c", "postgresql://db?hunter2"),
        "postgresql://db?password=hunter2@x",
        *(
            f"postgresql://me:{bare}@db/fleet"
            for bare in ("p@hunter2", "p@ss/hunter2", "hunter2/", "hunter2%")
        ),
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(tmp_path, url):
    with pytest.raises(InvalidArgumentError, match="such as sqlite:") as refusal:
        database.locate(url, tmp_path)
    assert "hunter2" not in str(refusal.value)


async def test_state_is_private_and_the_token_lasts(services, inventory):
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in inventory.state_dir.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}
    await inventory.stop()
    assert (await services.inventory()).token == inventory.token


async def test_what_cannot_be_stored_is_not_shown_and_is_stored_later(services, inventory, db, capsys):
    peer = await services.peer("watch")
    await inventory.add(peer.address, "a")
    before = await inventory.when("a", lambda instance: instance.HasField("info"))
    with db.full():
        peer.report(info_of(driver="580.82.07"))
        await eventually(lambda: "could not be stored" in "".join(capsys.readouterr()))
        async with refused("UNAVAILABLE", "disk full"):
            await inventory.remove("a")
        assert await inventory.get("a") == before
    await inventory.when("a", lambda instance: instance.gpu_driver.version == "580.82.07")
