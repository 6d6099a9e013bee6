import pytest

from tests.support.allocations import add_host as add_host
from tests.support.projects import engines as engines
from tests.support.projects import fleet as fleet
from tests.support.users import add_user, admin_of


@pytest.fixture
def admin(inventory):
    return admin_of(inventory)


@pytest.fixture
async def alice(inventory):
    return await add_user(inventory, "alice")


@pytest.fixture
async def bob(inventory):
    return await add_user(inventory, "bob")
