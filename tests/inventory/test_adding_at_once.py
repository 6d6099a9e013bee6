"""Hosts that are added at once end up as they would have one by one."""

import asyncio

import grpc

from gpufleet.inventory.v1.event_service_pb2 import ListEventsRequest
from gpufleet.inventory.v1.event_service_pb2_grpc import EventServiceStub
from gpufleet_inventory.store.state_store import StateStore
from tests.support.faults.relay import Relay
from tests.support.services import online, refused
from tests.support.waiting import eventually


async def test_a_burst_shares_transactions(inventory, monkeypatch):
    real, sizes = StateStore.commit, []

    async def commit(store, change):
        sizes.extend([len(change.added)] if change.added else [])
        await real(store, change)

    monkeypatch.setattr(StateStore, "commit", commit)
    names = [f"host-{number:03}" for number in range(100)]
    await asyncio.gather(*(inventory.add(f"unix:/nowhere/{name}", name, simulated=True) for name in names))
    assert await inventory.names(page_size=1000) == names
    assert sum(sizes) == 100 > len(sizes)
    listed = await EventServiceStub(inventory.channel).ListEvents(
        ListEventsRequest(instance="host-050"), metadata=inventory.admin
    )
    assert "admin" in {event.actor.token_name for event in listed.events}


async def test_of_two_that_clash_one_is_refused_and_a_repeat_gets_the_first_reply(inventory):
    asked = [("a", "one", "r1"), ("a", "one", "r1"), ("b", "two", ""), ("b", "other", ""), ("c", "two", "")]
    first, repeat, *clashing = await asyncio.gather(
        *(
            inventory.add(f"unix:/nowhere/{place}", name, simulated=True, request_id=request_id)
            for place, name, request_id in asked
        ),
        return_exceptions=True,
    )
    assert first == repeat
    refused = [outcome for outcome in clashing if isinstance(outcome, grpc.RpcError)]
    assert {error.code() for error in refused} == {grpc.StatusCode.ALREADY_EXISTS}
    stored = await inventory.instances()
    assert len({host.address for host in stored}) == len({host.name for host in stored}) == 4 - len(refused)


async def test_hosts_that_have_one_hostname_are_numbered(services, inventory):
    peers = [await services.peer("get", "watch") for _ in range(4)]
    added = await asyncio.gather(*(inventory.add(peer.address) for peer in peers))
    assert len({host.name for host in added}) == 4


async def test_a_new_host_is_watched_over_the_connection_that_introduced_it(services, inventory, monkeypatch):
    monkeypatch.setattr("gpufleet_inventory.hosts.dialing.KEEP_SECONDS", 3600)
    async with Relay("a", str((await services.peer("get", "watch")).address)).running() as relay:
        connections, accept = [], relay._connect
        monkeypatch.setattr(relay, "_connect", lambda *ends: connections.append(ends) or accept(*ends))
        await inventory.add(relay.address, "a")
        await inventory.when("a", online)
        assert len(connections) == 1

        monkeypatch.setattr("gpufleet_inventory.hosts.dialing.KEEP_SECONDS", 0.01)
        async with refused("ALREADY_EXISTS", "already added"):
            await inventory.add(relay.address, "b")
        await eventually(lambda: connections[1][1].is_closing())
