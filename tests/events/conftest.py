import pytest

from gpufleet.client import Client
from gpufleet.inventory.v1.event_service_pb2 import ListEventsRequest
from gpufleet.inventory.v1.event_service_pb2_grpc import EventServiceStub
from gpufleet_inventory.store import database
from tests.support.stores import open_store
from tests.support.waiting import eventually


class Story:
    """An inventory's events, oldest first. It goes on working when the inventory is started again."""

    def __init__(self, inventory):
        self.stub = EventServiceStub(inventory.channel)

    async def events(self, *kinds, **filters):
        page = await self.stub.ListEvents(ListEventsRequest(page_size=1000, **filters), wait_for_ready=True)
        return [each for each in reversed(page.events) if not kinds or each.kind in kinds]

    async def kinds(self, **filters):
        return [each.kind for each in await self.events(**filters)]

    async def until(self, kind):
        return (await eventually(lambda: self.events(kind)))[-1]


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
