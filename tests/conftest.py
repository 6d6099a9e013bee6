import asyncio
import contextlib
import os
import signal

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Whoever runs the tests may be logged in to a real fleet. A test that logs in has a folder of its own.
os.environ["XDG_CONFIG_HOME"] = "/proc/nonexistent"

import pytest
from click.testing import CliRunner
from hypothesis import settings

from gpufleet_cli.main import cli
from gpufleet_rpc import batch_leak
from gpufleet_sim.tree import Tree

# Services that run inside a test get what a process of their own does.
batch_leak.mend()
# Under `nohup` or `&` these are ignored, as they would then be in the processes that tests send them to.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--postgresql", action="store_true", help="Run the tests that have an inventory, on PostgreSQL."
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("postgresql"):
        items[:] = filter(takes_either_database, items)


def takes_either_database(test):
    has_its_own = "postgres" in test.fixturenames or test.get_closest_marker("own_database")
    return "database_url" in test.fixturenames and not (has_its_own or test.get_closest_marker("shim_only"))


@pytest.fixture
def tree(tmp_path):
    """An empty root."""
    return Tree(tmp_path / "root")


@pytest.fixture(scope="session")
def postgres():
    """A server that tests share. One that stops it starts a `Postgres` of its own."""
    from tests.support.postgres import Postgres

    with contextlib.closing(Postgres()) as server:
        yield server


@pytest.fixture
def database_url(request):
    """None stands for SQLite, in the state folder."""
    if request.config.getoption("postgresql"):
        return request.getfixturevalue("postgres").new_database()
    return None


@pytest.fixture
def db(database_url, tmp_path):
    from tests.support.databases import Database

    return Database(database_url, tmp_path / "state")


@pytest.fixture
def shell(tmp_path, database_url):
    from tests.support.processes import Shell

    with contextlib.closing(Shell(tmp_path)) as opened:
        opened.environment |= {"GPUFLEET_DATABASE": database_url} if database_url else {}
        yield opened


@pytest.fixture
async def services(tmp_path, database_url):
    from tests.support.services import Services

    async with contextlib.AsyncExitStack() as stack:
        yield Services(tmp_path, stack, database_url)


@pytest.fixture
async def inventory(services, monkeypatch):
    monkeypatch.setattr("gpufleet_inventory.hosts.watching.POLL_SECONDS", 0.05)
    monkeypatch.setattr("gpufleet_inventory.hosts.watching.LONGEST_RETRY_SECONDS", 0.2)
    monkeypatch.setattr("gpufleet_inventory.hosts.registry.INTRODUCTION_SECONDS", 1.5)
    return await services.inventory()


@pytest.fixture
def run(inventory, monkeypatch):
    """Runs a command in a thread, against the inventory in the test's own event loop."""
    # Unconfigured, the services' logs would mix with the command's output.
    for level in ("debug", "info", "warning"):
        monkeypatch.setattr(f"structlog.PrintLogger.{level}", lambda *_: None)
    known = {"GPUFLEET_SERVER": str(inventory.address), "GPUFLEET_STATE_DIR": str(inventory.state_dir)}

    async def invoke(*arguments, status=0, **variables):
        environment = {"GPUFLEET_TOKEN": None, **known, **variables}
        result = await asyncio.to_thread(
            CliRunner().invoke, cli, list(map(str, arguments)), env=environment, catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return result

    return invoke
