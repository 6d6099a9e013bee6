import pytest

from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE
from gpufleet_inventory.store.replica import SHARDS
from tests.support.waiting import eventually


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


async def evenly_shared(db, replicas):
    def is_even():
        held = db.shares().values()
        return (
            sum(map(len, held)) == SHARDS
            and len(held) == replicas
            and max(map(len, held)) < SHARDS / replicas + 1
        )

    await eventually(is_even)


async def shows(inventory, names, driver=None):
    async def check():
        instances = await inventory.instances()
        return [each.name for each in instances] == sorted(names) and all(
            each.status == INSTANCE_STATUS_ONLINE and driver in (None, each.gpu_driver.version)
            for each in instances
        )

    await eventually(check)
