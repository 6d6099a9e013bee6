import pytest

from gpufleet.client import Client
from gpufleet_inventory.store import database
from tests.support.events import Story
from tests.support.stores import open_store


@pytest.fixture
def story(inventory):
    return Story(inventory)


@pytest.fixture
def client(inventory):
    with Client(str(inventory.address), token=inventory.token) as connected:
        yield connected


@pytest.fixture
def store(db):
    with database.opened(db.location) as engine:
        opened = open_store(engine)
        opened.restarted = lambda: open_store(engine)
        opened.engine = engine
        yield opened
