"""A backup to restore, and a wait for its instances."""

import contextlib

import pytest

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_inventory.auth.authority import DEFAULT_LIFETIME, Authority
from gpufleet_inventory.store import backups, database
from gpufleet_inventory.store.transactions import Change
from tests.support.stores import open_store
from tests.support.waiting import eventually


@pytest.fixture
async def stopped_fleet(tmp_path):
    """A state folder, and its backup."""
    Authority(folder := tmp_path / "old", DEFAULT_LIFETIME).close()
    with database.opened(folder / "inventory.db") as engine:
        await open_store(engine).commit(Change(added=[Instance(id="id-1", name="one")]))
    backups.back_up(None, folder, tmp_path / "backup")
    return folder, tmp_path / "backup"


async def names_become(inventory, names):
    async def check():
        with contextlib.suppress(Exception):
            return await inventory.names() == names

    await eventually(check)
