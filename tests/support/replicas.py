"""Waits and hosts for several inventories on one database."""

import itertools

from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE
from gpufleet_inventory.store.replica import SHARDS
from tests.support.waiting import eventually

NAMES = [f"host-{number:02}" for number in range(24)]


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


async def add_peers(services, *inventories):
    peers = [await services.peer("watch") for _ in NAMES]
    for name, peer, inventory in zip(NAMES, peers, itertools.cycle(inventories)):
        await inventory.add(peer.address, name)
    return peers
