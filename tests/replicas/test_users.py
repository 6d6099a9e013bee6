"""Users, their limits and the end of their tokens hold at every replica."""

import asyncio
import contextlib

from gpufleet.errors import UnauthenticatedError
from gpufleet.inventory.v1.inventory_service_pb2 import WatchInstancesRequest
from tests.support.allocations import add_host as add_host
from tests.support.allocations import allocate
from tests.support.services import refused
from tests.support.users import Person, add_user, admin_of
from tests.support.waiting import eventually, patiently


async def test_a_burst_at_two_replicas_keeps_to_the_limit(inventory, other, add_host):
    for name in "abcd":
        await add_host(name, count=4)
    here = await add_user(inventory, "alice", max_gpus=5)
    there = Person(other, here.token)

    async def is_known():
        with contextlib.suppress(UnauthenticatedError):
            return await there.who_am_i()

    await eventually(is_known)
    made = await asyncio.gather(
        *(allocate(one, "1", here.bearer) for one in (inventory, other) * 8), return_exceptions=True
    )
    assert sum("may hold 5 GPUs" in str(one) for one in made) == 11
    for person, replies in ((here, made[::2]), (there, made[1::2])):
        granted = {one.id for one in replies if not isinstance(one, Exception)}
        assert granted <= {one.id for one in await person.list_allocations()}

    async def both_list_all():
        return [len(await person.list_allocations()) for person in (here, there)] == [5, 5]

    await eventually(both_list_all)

    watch = other.stub.WatchInstances(WatchInstancesRequest(), metadata=here.bearer)
    await watch.read()
    assert (await admin_of(inventory).remove_user("alice")).gpu_count == 5
    async with patiently(lambda: "The watch goes on."), refused("UNAUTHENTICATED", "revoked"):
        while True:
            await watch.read()
