"""Many requests at once, and callers that give up."""

import asyncio

from gpufleet.inventory.v1.assignment_pb2 import Assignment
from gpufleet_inventory.hosts.shim_client import ShimClient
from tests.support.allocations import add_host as add_host
from tests.support.allocations import allocate
from tests.support.services import refused
from tests.support.waiting import eventually


def assignments(db):
    return db.execute("SELECT name FROM record WHERE type = :type", type=Assignment.DESCRIPTOR.full_name)


async def test_a_burst_takes_every_idle_host_and_asks_each_once(inventory, add_host, monkeypatch, db):
    names = [f"host-{number:02}" for number in range(12)]
    for name in names:
        await add_host(name, count=2)
    real, pinged = ShimClient.ping, []

    async def ping(shim, seconds):
        pinged.append(shim)
        await real(shim, seconds)

    monkeypatch.setattr(ShimClient, "ping", ping)
    made = await asyncio.gather(*(allocate(inventory, "2") for _ in names))
    assert (sorted(allocation.instance for allocation in made), len(pinged)) == (names, len(names))
    assert assignments(db) == []
    async with refused("RESOURCE_EXHAUSTED", "held by allocation"):
        await allocate(inventory, "1")


async def test_what_no_shim_was_asked_for_is_dropped_when_its_caller_gives_up(
    inventory, add_host, monkeypatch, db
):
    await add_host("a", count=1)
    is_planned, may_go_on = asyncio.Event(), asyncio.Event()

    async def slow_ping(_shim, _seconds):
        is_planned.set()
        await may_go_on.wait()

    monkeypatch.setattr(ShimClient, "ping", slow_ping)
    calling = asyncio.ensure_future(allocate(inventory, "1", request_id="first"))
    await is_planned.wait()
    assert len(assignments(db)) == 1
    calling.cancel()
    await asyncio.wait([calling])
    # The same connection, so the inventory has the cancellation before it has these.
    for _call in range(5):
        await inventory.names()
    may_go_on.set()
    await eventually(lambda: not assignments(db))
    assert not (await inventory.get("a")).usage.allocations
    assert (await allocate(inventory, "1", request_id="second")).instance == "a"
