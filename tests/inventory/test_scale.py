"""What lets one inventory hold a large fleet. The benchmarks time it."""

import asyncio
import contextlib
import gc
import json
import socket
from pathlib import Path

import grpc
import psutil
import sqlalchemy as sa

from gpufleet.inventory.v1 import inventory_service_pb2 as api
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, INSTANCE_STATUS_UNREACHABLE, Instance
from gpufleet.inventory.v1.metrics_service_pb2 import GetMetricsRequest
from gpufleet.inventory.v1.metrics_service_pb2_grpc import MetricsServiceStub
from gpufleet_gateway.encoding import Encoder
from gpufleet_inventory.hosts import watching
from gpufleet_inventory.hosts.observations import Facts
from gpufleet_inventory.hosts.shim_client import ShimClient
from gpufleet_rpc import channels, limits, many_connections
from tests.support import needs
from tests.support.faults.relay import Relay
from tests.support.services import info_of, refused
from tests.support.waiting import eventually, patiently


async def add_online(services, inventory, name):
    peer = await services.peer("watch")
    await inventory.add(peer.address, name)
    await inventory.when(name, lambda instance: instance.status == INSTANCE_STATUS_ONLINE)
    return peer


async def change_much(inventory, peer, number):
    """With a report so large that a few of them fill every buffer on the way to a watcher."""
    info = info_of(driver=str(number))
    info.addresses.extend(["x" * 1000] * 1000)
    peer.report(info)
    await inventory.when("busy", lambda instance: instance.gpu_driver.version == str(number))


async def test_reconnects_are_paced_and_stored_facts_are_listed_meanwhile(services, inventory, monkeypatch):
    peers = [await add_online(services, inventory, name) for name in "abcd"]
    await inventory.stop()
    for peer in peers:
        peer.calls.clear()
    # Two connects an hour.
    monkeypatch.setattr(watching, "_TICK_SECONDS", 3600)
    monkeypatch.setattr(watching, "CONNECTS_PER_SECOND", 1.5 / 3600)
    inventory = await services.inventory()
    listed = (await inventory.stub.ListInstances(api.ListInstancesRequest())).instances
    assert [each.gpu_driver.version for each in listed] == ["570.86.15"] * 4
    for name, peer in zip("ab", peers, strict=False):
        peer.report(info_of(driver="2"))
        await inventory.when(name, lambda instance: instance.gpu_driver.version == "2")
    assert [peer.calls for peer in peers] == [["WatchInstanceInfo"]] * 2 + [[]] * 2


async def test_every_watch_and_poll_is_rate_limited(services, inventory, monkeypatch):
    peer = await services.peer("get")

    async def note_limiter(_limiter):
        peer.calls.append("limiter")

    monkeypatch.setattr(watching.RateLimiter, "acquire", note_limiter)
    await inventory.add(peer.address, "a", simulated=True)
    await eventually(lambda: peer.calls.count("WatchInstanceInfo") > 2)
    calls = [each for each in peer.calls if each == "limiter" or each.endswith("InstanceInfo")]
    assert calls[:8] == ["limiter", "WatchInstanceInfo", "limiter", "GetInstanceInfo"] * 2


async def test_reads_need_no_database(services, inventory, monkeypatch):
    await add_online(services, inventory, "a")
    http = (await services.gateway(inventory.address)).http

    def fail(*_arguments, **_options):
        raise sa.exc.DBAPIError("", None, OSError("gone"))

    with monkeypatch.context() as patch:
        patch.setattr(sa.Connection, "execute", fail)
        for path in ("instances", "instances/a", "offers", "drivers", "allocations", "fleets"):
            assert (path, (await http.get(f"/v1/{path}")).status_code) == (path, 200)
        assert (await inventory.stub.WatchInstances(api.WatchInstancesRequest()).read()).synced
        async with refused("UNAVAILABLE", "database"):
            await inventory.remove("a")


async def test_a_follower_does_not_keep_the_last_report(services, inventory):
    def kept():
        gc.collect()
        return [each for each in gc.get_objects() if type(each) is Facts and each.info == info]

    info = info_of(hostname="forgettable")
    await inventory.add((await services.peer("watch", info=info)).address, "a")
    await inventory.when("a", lambda instance: instance.HasField("info"))
    await eventually(lambda: not kept())


async def test_a_watcher_that_stops_reading_is_dropped_and_resumes(services, inventory, monkeypatch):
    monkeypatch.setattr(limits, "STALLED_SECONDS", 0.3)
    monkeypatch.setattr(limits, "MAX_STREAMS", 1)
    await add_online(services, inventory, "quiet")
    peer, changes = await add_online(services, inventory, "busy"), []

    async def is_dropped_after_a_change():
        changes.append(await change_much(inventory, peer, len(changes)))
        metrics = await MetricsServiceStub(inventory.channel).GetMetrics(GetMetricsRequest())
        return ("WatchInstances", "UNAVAILABLE") in [(each.method, each.code) for each in metrics.requests]

    async with channels.connect(inventory.address) as channel:
        watch = type(inventory.stub)(channel).WatchInstances
        stalled = watch(api.WatchInstancesRequest())
        steps = [await stalled.read()]
        await eventually(is_dropped_after_a_change)
        async with refused("RESOURCE_EXHAUSTED", "open streams"):
            await watch(api.WatchInstancesRequest()).read()
        await change_much(inventory, peer, 999)
        async with refused("UNAVAILABLE", "Resume it"):
            while True:
                steps.append(await stalled.read())

        async def resumed():
            with contextlib.suppress(grpc.RpcError):
                return await watch(api.WatchInstancesRequest(resume_token=steps[-1].resume_token)).read()

        step = await eventually(resumed)
    assert (step.reset, [(e.name, e.gpu_driver.version) for e in step.instances]) == (
        False,
        [("busy", "999")],
    )


async def test_the_gateway_drops_a_watcher_that_stops_reading(services, inventory, monkeypatch):
    await add_online(services, inventory, "quiet")
    peer, changes = await add_online(services, inventory, "busy"), []
    with monkeypatch.context() as patch:
        patch.setattr(limits, "STALLED_SECONDS", 0.3)
        gateway = await services.gateway(inventory.address)
    # A second watch is let in only when the inventory has seen the first one end.
    monkeypatch.setattr(limits, "MAX_STREAMS", 1)
    http = (await services.gateway(inventory.address)).http
    loop = asyncio.get_running_loop()
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.setblocking(False)
        await loop.sock_connect(stalled, (gateway.address.host, gateway.address.port))
        await loop.sock_sendall(stalled, b"GET /v1/instances:watch HTTP/1.1\r\nHost: localhost\r\n\r\n")
        received = b""
        async with patiently(lambda: received):
            while b"\ndata: " not in received:
                received += await loop.sock_recv(stalled, 4096)
        place = {"last-event-id": received.partition(b"\nid: ")[2].split()[0]}

        async def resumed_after_a_change():
            changes.append(await change_much(inventory, peer, len(changes)))
            async with http.stream("GET", "/v1/instances:watch", headers=place) as response:
                async for line in response.aiter_lines():
                    if line.startswith("data: "):
                        return json.loads(line.removeprefix("data: "))
            assert response.status_code == 429
            return None

        step = await eventually(resumed_after_a_change)
    assert (step["reset"], [each["name"] for each in step["instances"]]) == (False, ["busy"])
    assert step["instances"][0]["gpu_driver"]["version"] == str(len(changes) - 1)


async def test_a_first_listing_lets_the_gateway_do_other_work():
    reply = api.ListInstancesResponse(instances=[Instance(id=str(n)) for n in range(100)])
    listing = asyncio.create_task(Encoder().encode(reply))
    await asyncio.sleep(0)
    assert not listing.done()
    assert len(json.loads(await listing)["instances"]) == 100


def test_only_the_timers_of_grpc_may_run_late(shell):
    needs.root_user()
    process = psutil.Process(shell.inventory().popen.pid)
    slack = {each.id: int(Path(f"/proc/{each.id}/timerslack_ns").read_text()) for each in process.threads()}
    of_grpc = {slack[each] for each in slack if Path(f"/proc/{each}/comm").read_text() == "event_engine\n"}
    assert of_grpc == {many_connections.TIMER_SLACK_NANOSECONDS}
    assert slack[process.pid] == int(Path("/proc/self/timerslack_ns").read_text())


async def test_a_lost_host_is_unreachable_even_if_no_fresh_attempt_can_begin(
    services, inventory, monkeypatch
):
    peer = await add_online(services, inventory, "a")
    monkeypatch.setattr(watching, "RECONNECT_SECONDS", 0.05)
    monkeypatch.setattr(watching.RateLimiter, "acquire", lambda _limiter: asyncio.Event().wait())
    await peer.stop()
    await inventory.when("a", lambda instance: instance.status == INSTANCE_STATUS_UNREACHABLE)


async def test_attempts_on_silent_hosts_are_limited_and_hold_up_no_other(services, monkeypatch):
    monkeypatch.setattr(watching, "SILENT_ATTEMPTS_AT_ONCE", 1)
    monkeypatch.setattr(watching, "LONGEST_RETRY_SECONDS", 0.2)
    monkeypatch.setattr(channels, "CONNECT_SECONDS", 1)
    inventory, watch, open_watches, seen = await services.inventory(), ShimClient.watch, set(), []

    async def counted_watch(shim):
        open_watches.add(shim)
        seen.append(len(open_watches))
        try:
            async for facts in watch(shim):
                yield facts
        finally:
            open_watches.discard(shim)

    monkeypatch.setattr(ShimClient, "watch", counted_watch)
    relays = [Relay(name, str((await services.peer("watch")).address)) for name in "ab"]
    async with relays[0].running(), relays[1].running():
        with relays[0].partitioned(), relays[1].partitioned():
            for relay in relays:
                await inventory.add(relay.address, relay.name, simulated=True)
            await eventually(lambda: len(seen) >= 4)
            assert seen[:2] == [1, 2]
            assert seen[3] == 1
            await add_online(services, inventory, "c")
        for relay in relays:
            await inventory.when(relay.name, lambda instance: instance.status == INSTANCE_STATUS_ONLINE)


def test_the_timeouts_for_a_silent_host_add_up_to_no_more_than_the_target():
    noticed = watching.POLL_SECONDS + channels.PING_EVERY_SECONDS + channels.PING_TIMEOUT_SECONDS
    assert noticed + watching.RECONNECT_SECONDS <= 45
