"""Replicas as real processes, which are killed and paused."""

import asyncio
import contextlib
import itertools
import signal

import grpc
import pytest

from gpufleet_inventory.store.replica import shard_of
from gpufleet_rpc import channels
from gpufleet_rpc.addresses import parse_address
from tests.support.events import Story
from tests.support.replicas import NAMES, add_peers, evenly_shared, shows
from tests.support.services import Inventory, info_of
from tests.support.waiting import eventually


@pytest.fixture
async def replica(shell):
    async def start():
        process = await asyncio.to_thread(shell.inventory)
        running = Inventory(stack, parse_address(process.address))
        running.use(await stack.enter_async_context(channels.connect(running.address)), shell.state_dir)
        running.process = process
        return running

    async with contextlib.AsyncExitStack() as stack:
        yield start


async def test_killing_one_of_two_under_load_loses_nothing(services, replica, db):
    doomed, survivor = await replica(), await replica()
    await evenly_shared(db, 2)
    peers, acknowledged, is_done = await add_peers(services, doomed, survivor), {}, False
    await shows(survivor, NAMES)

    async def write(client):
        for number in itertools.takewhile(lambda _: not is_done, itertools.count()):
            name = f"w{client}-{number}"
            peers[(client + number) % len(peers)].report(info_of(driver=f"{client}.{number}"))
            for each in itertools.cycle((doomed, survivor) if client % 2 else (survivor, doomed)):
                with contextlib.suppress(grpc.aio.AioRpcError):
                    added = await each.add(f"unix:/nowhere/{name}", name, simulated=True, request_id=name)
                    acknowledged[name] = added.id
                    break

    writing = asyncio.gather(*map(write, range(6)))
    await eventually(lambda: len(acknowledged) >= 40)
    doomed.process.stop(signal.SIGKILL)
    at_the_kill = len(acknowledged)
    await eventually(lambda: len(acknowledged) >= at_the_kill + 40)
    is_done = True
    await writing

    assert {each.name: each.id for each in await survivor.instances() if each.simulated} == acknowledged
    added = [each.instance for each in await Story(survivor).events("host_added")]
    assert sorted(added) == sorted([*NAMES, *acknowledged])
    for name, peer in zip(NAMES, peers, strict=True):
        peer.report(info_of(driver="580.82.07"))
        await survivor.when(name, lambda now: now.gpu_driver.version == "580.82.07")


async def test_a_paused_replica_loses_its_hosts_and_writes_nothing_stale(services, replica, db):
    paused = await replica()
    [session] = db.shares()
    peers, awake = await add_peers(services, paused), await services.inventory()
    await evenly_shared(db, 2)
    await shows(awake, NAMES)
    own = [shard_of(each.id) in db.shares()[session] for each in await awake.instances()]
    assert any(own)

    paused.process.popen.send_signal(signal.SIGSTOP)
    for peer in itertools.compress(peers, own):
        peer.report(info_of(driver="1.0"))
    # That report waits in the paused one's socket, and the next never gets there.
    await asyncio.sleep(0.5)
    for peer in peers:
        await peer.stop()
        await services.peer("watch", info=info_of(driver="2.0"), listen=peer.address)
    await shows(awake, NAMES, "2.0")

    paused.process.popen.send_signal(signal.SIGCONT)
    await evenly_shared(db, 2)
    await paused.add("unix:/nowhere", "after", simulated=True)
    await paused.remove("after")
    await shows(paused, NAMES, "2.0")
    assert [each.to_value for each in await Story(paused).events("driver_changed")] == ["2.0"] * len(NAMES)
