import pytest

from tests.support.replicas import evenly_shared


@pytest.fixture
def database_url(postgres):
    return postgres.new_database()


@pytest.fixture(autouse=True)
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr("gpufleet_inventory.store.replica.HEARTBEAT_SECONDS", 0.1)


@pytest.fixture
async def other(services, inventory, db):
    """A second replica, once both have their halves."""
    second = await services.inventory()
    await evenly_shared(db, 2)
    return second
