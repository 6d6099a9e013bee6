import asyncio
import contextlib
import json
import types

import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from gpufleet.client import Client
from gpufleet.common.v1.health_pb2 import AcceleratorHealth, Health
from gpufleet.common.v1.usage_pb2 import AcceleratorUsage, Usage
from gpufleet.inventory.v1 import inventory_service_pb2 as api
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE as ONLINE
from gpufleet.inventory.v1.inventory_service_pb2_grpc import InventoryServiceStub
from gpufleet.shim.v1 import instance_info_service_pb2 as info_api
from gpufleet.shim.v1.instance_info_service_pb2_grpc import InstanceInfoServiceStub
from gpufleet_gateway import front_door
from gpufleet_gateway.http_protocol import MAX_HEAD_BYTES
from gpufleet_inventory.hosts.observations import MAX_ACCELERATORS
from gpufleet_rpc import channels, errors, limits, paging
from gpufleet_rpc.addresses import UnixAddress
from gpufleet_rpc.request_counts import RequestCounts
from gpufleet_rpc.server import serving
from gpufleet_rpc.tls import ClientTls
from tests.support.joining import Host
from tests.support.services import ANY_PORT, completed, info_of, refused
from tests.support.waiting import eventually

LIST, WATCH = api.ListInstancesRequest(), api.WatchInstancesRequest()


@pytest.fixture
def clock(monkeypatch):
    """Stands still for the limits alone."""
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(limits, "time", clock)
    return clock


@pytest.fixture
def low(clock, monkeypatch):
    """Goes before the fixtures of the services."""
    monkeypatch.setattr(limits, "REQUEST_BURST", 16)
    monkeypatch.setattr(limits, "REQUESTS_PER_SECOND", 4)
    monkeypatch.setattr(front_door, "REQUEST_BURST", 8)
    monkeypatch.setattr(front_door, "REQUESTS_PER_SECOND", 2)


@pytest.fixture
def few_streams(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STREAMS", 2)
    monkeypatch.setattr(limits, "MAX_STREAMS_WITHOUT_TOKEN", 3)


def admitted(rate, sender, attempts):
    for done in range(attempts):
        try:
            rate.count(sender)
        except errors.TooManyRequestsError:
            return done
    return attempts


async def opened(call):
    await call.read()
    return call


def from_address(gateway, address):
    # Loading the system's certificates for plain HTTP would take most of a test's time.
    transport = httpx.AsyncHTTPTransport(local_address=address, verify=False)
    return httpx.AsyncClient(base_url=f"http://{gateway.address}", transport=transport, timeout=60)


def test_a_rate_is_a_burst_and_then_a_steady_flow(clock):
    rate = limits.RequestRate(100, 8)
    assert [admitted(rate, "a", 500) for _ in range(3)] == [100, 0, 0]
    clock.now += 2
    assert admitted(rate, "a", 500) == 16
    clock.now += 1e6
    assert admitted(rate, "a", 500) == 100


@pytest.mark.parametrize("limited", [limits, front_door])
def test_the_largest_simulation_fits_in_one_burst(clock, limited):
    rate = limits.RequestRate(limited.REQUEST_BURST, limited.REQUESTS_PER_SECOND)
    assert 19_999 <= admitted(rate, "a", 10**6) <= limited.REQUEST_BURST


def test_many_callers_neither_fill_the_memory_nor_free_a_runaway(clock):
    rate = limits.RequestRate(1, 1)
    rate.count("runaway")
    for number in range(2 * limits.MAX_REMEMBERED_CALLERS):
        assert (admitted(rate, number, 1), admitted(rate, "runaway", 1)) == (1, 0)
    assert len(rate._full_at) == limits.MAX_REMEMBERED_CALLERS


def test_callers_that_have_rested_are_forgotten_and_a_runaway_is_not(clock):
    rate = limits.RequestRate(100, 1)
    for number in range(50):
        rate.count(number)
    assert admitted(rate, "runaway", 500) == 100
    clock.now += 2
    rate.count("new")
    assert list(rate._full_at) == ["runaway", "new"]
    assert admitted(rate, "runaway", 500) == 2


async def test_a_runaway_is_refused_and_locks_nobody_out(low, clock, inventory, run):
    for _ in range(16):
        await inventory.stub.ListInstances(LIST)
    call = inventory.stub.ListInstances(LIST)
    async with refused("RESOURCE_EXHAUSTED", "the limit is 16 in a burst, and then 4 a second"):
        await call
    assert (await call.trailing_metadata())["retry-after"] == "1"
    await HealthStub(inventory.channel).Check(HealthCheckRequest())
    await inventory.stub.ListInstances(LIST, metadata=inventory.admin)
    await run("fleet")
    clock.now += 1
    await inventory.stub.ListInstances(LIST)


async def test_a_wrong_token_uses_up_nobodys_share(low, inventory):
    for _ in range(20):
        async with refused("UNAUTHENTICATED"):
            await inventory.stub.ListInstances(LIST, metadata=(("authorization", "Bearer no"),))
    await inventory.stub.ListInstances(LIST)


async def test_the_client_tells_a_limit_from_a_lack_of_gpus(low, inventory):
    def allocate_until_limited():
        with Client(str(inventory.address), token=inventory.token) as client:
            for _ in range(16):
                with pytest.raises(errors.ResourceExhaustedError, match="No host"):
                    client.allocate("1")
            with pytest.raises(errors.TooManyRequestsError) as refusal:
                client.allocate("1")
        return refusal.value

    refusal = await asyncio.to_thread(allocate_until_limited)
    assert not isinstance(refusal, errors.ResourceExhaustedError)
    assert refusal.retry_after_seconds == 1


async def test_the_gateway_limits_each_address_and_token(low, clock, services, inventory):
    gateway = await services.gateway(inventory.address)
    for address in ("127.0.0.2", "127.0.0.3", "127.0.0.4"):
        async with from_address(gateway, address) as http:
            replies = [await http.get("/v1/instances") for _ in range(9)]
            assert [each.status_code for each in replies] == [200] * 8 + [429]
            assert (await http.get("/healthz")).is_success
            assert (await http.get("/v1/instances", headers=dict(inventory.admin))).is_success
    assert replies[-1].headers["retry-after"] == "1"
    assert "the limit is 8 in a burst" in replies[-1].json()["message"]


async def test_a_lack_of_gpus_has_no_retry_after(services, inventory):
    http = (await services.gateway(inventory.address)).http
    reply = await http.post("/v1/allocations", json={"gpu": {"spec": "1"}}, headers=dict(inventory.admin))
    assert (reply.status_code, "retry-after" in reply.headers) == (429, False)


async def test_open_watches_are_limited_for_each_caller(few_streams, inventory, run):
    watch = inventory.stub.WatchInstances
    async with channels.connect(inventory.address) as other:
        held = [await opened(watch(WATCH)), await opened(InventoryServiceStub(other).WatchInstances(WATCH))]
        async with refused("RESOURCE_EXHAUSTED", "'127.0.0.1', without a token, has reached the limit of 2"):
            await watch(WATCH).read()
        assert "limit of 2 for WatchInstances" in (await run("fleet", "-w", status=1)).stderr
        held += [await opened(watch(WATCH, metadata=inventory.admin)) for _ in range(2)]
        async with refused("RESOURCE_EXHAUSTED", "The token admin has reached the limit of 2"):
            await watch(WATCH, metadata=inventory.admin).read()
        health = HealthStub(inventory.channel)
        held += [await opened(health.Watch(HealthCheckRequest())) for _ in range(2)]
        async with refused("RESOURCE_EXHAUSTED", "limit of 2 for Watch."):
            await health.Watch(HealthCheckRequest()).read()
        await health.Check(HealthCheckRequest())


@pytest.mark.parametrize("is_sending", [False, True])
async def test_a_stream_that_ends_gives_its_place_back(few_streams, is_sending):
    class Watched:
        async def WatchInstanceInfo(self, _request):
            yield b""
            while is_sending:
                yield info_api.WatchInstanceInfoResponse(info=info_of(hostname="h" * 2**20))
            await asyncio.Event().wait()

    async def watch():
        try:
            return [await opened(stub.WatchInstanceInfo(info_api.WatchInstanceInfoRequest()))]
        except grpc.RpcError:
            return None

    counts = RequestCounts()
    service = info_api.DESCRIPTOR.services_by_name["InstanceInfoService"]
    server = serving(
        "test", {service: completed(service, Watched())}, lambda _call: None, {ANY_PORT: None}, counts
    )
    async with server as [address], channels.connect(address) as channel:
        stub = InstanceInfoServiceStub(channel)
        for _ in range(3):
            held = [*await eventually(watch), *await eventually(watch)]
            assert await watch() is None
            for each in held:
                each.cancel()
    assert {code for _, code in counts.by_method_and_code} == {"CANCELLED", "RESOURCE_EXHAUSTED"}


async def test_the_gateways_watchers_are_counted_apart_and_together(few_streams, services, inventory):
    gateway = await services.gateway(inventory.address)

    async def watch(http, **options):
        return await http.send(http.build_request("GET", "/v1/instances:watch", **options), stream=True)

    async with from_address(gateway, "127.0.0.2") as one, from_address(gateway, "127.0.0.3") as other:
        replies = [await watch(http) for http in (one, one, one, other, other)]
        replies.append(await watch(other, headers=dict(inventory.admin)))
        assert [each.status_code for each in replies] == [200, 200, 429, 200, 429, 200]
        for reply, who in ((replies[2], "'127.0.0.2'"), (replies[4], "Callers without a token")):
            assert who in json.loads(await reply.aread())["message"]
            assert reply.headers["retry-after"] == "5"
        await replies[0].aclose()

        async def has_room():
            return (await watch(other)).is_success

        await eventually(has_room)


async def test_a_flooded_shim_still_serves_its_owner_and_its_inventory(
    low, few_streams, services, inventory, tree
):
    get, watch = info_api.GetInstanceInfoRequest(), info_api.WatchInstanceInfoRequest()
    tree.add_host("gpu-1")
    shim = await services.shim(tree, refresh=60)
    stub = InstanceInfoServiceStub(shim.channel)
    held = [await opened(stub.WatchInstanceInfo(watch)) for _ in range(2)]
    async with refused("RESOURCE_EXHAUSTED", "Too many open streams"):
        await stub.WatchInstanceInfo(watch).read()
    async with refused("RESOURCE_EXHAUSTED", "Too many requests"):
        for _ in range(16):
            await stub.GetInstanceInfo(get)
    async with channels.connect(UnixAddress(shim.state_dir / "shim.sock")) as channel:
        held += [await opened(InstanceInfoServiceStub(channel).WatchInstanceInfo(watch)) for _ in range(20)]
    await inventory.add(shim.address, "plain")
    watching = inventory.stub.WatchInstances(WATCH)
    async for step in watching:
        if any(each.status == ONLINE and each.info.hostname == "gpu-1" for each in step.instances):
            break
        assert not any(each.status_message for each in step.instances)


async def test_a_shim_has_no_limit_for_its_inventorys_certificate(few_streams, services, inventory):
    host = Host(services, "gpu-1")
    name = (await host.join(inventory)).certificate.name
    await host.start()
    keys = inventory.state_dir / "keys"
    identity = (keys / "client.pem").read_bytes()
    async with channels.connect(
        host.address, ClientTls((keys / "ca.crt").read_bytes(), identity, name)
    ) as channel:
        watch = InstanceInfoServiceStub(channel).WatchInstanceInfo
        held = [await opened(watch(info_api.WatchInstanceInfoRequest())) for _ in range(5)]
        assert not any(each.done() for each in held)


@pytest.mark.parametrize("start", [b"GET /", b"GET / HTTP/1.1\r\nA: "])
async def test_a_request_head_that_never_ends_is_refused(services, inventory, start):
    gateway = await services.gateway(inventory.address)
    for _ in range(3):
        assert (await gateway.http.get("/healthz", headers={"a": "b" * (MAX_HEAD_BYTES - 500)})).is_success
    reader, writer = await asyncio.open_connection(gateway.address.host, gateway.address.port)
    with contextlib.closing(writer):
        writer.write(start.ljust(MAX_HEAD_BYTES + 1, b"a"))
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert (head.split()[1], "limit of 64 KiB" in json.loads(body)["message"]) == (b"431", True)


@pytest.mark.parametrize("serves", ["watch", "get"])
async def test_a_host_with_too_many_devices_is_cut_short_and_says_so(services, inventory, run, serves):
    ids = [f"nvidia-{number}" for number in range(20_000)]
    report = info_api.WatchInstanceInfoResponse(
        info=info_of(count=len(ids)),
        health=Health(accelerators=[AcceleratorHealth(accelerator_id=each) for each in ids]),
        usage=Usage(accelerators=[AcceleratorUsage(accelerator_id=each) for each in ids]),
    )
    sent = report.SerializeToString() if serves == "watch" else report.info
    await inventory.add((await services.peer(serves, info=sent)).address, "over")
    await inventory.add((await services.peer(serves, info=info_of(count=MAX_ACCELERATORS))).address, "full")
    over, full = [await inventory.when(name, lambda each: each.status == ONLINE) for name in ("over", "full")]
    assert (over.info.accelerators, list(full.info.problems)) == (full.info.accelerators, [])
    assert max(len(part.accelerators) for part in (over.info, over.health, over.usage)) == MAX_ACCELERATORS
    assert "Of 20,000 devices, the first 1,024 are listed" in (await run("host", "show", "over")).output


async def test_a_request_that_is_too_large_is_not_taken_for_a_lack_of_gpus(inventory, run):
    result = await run("allocate", "--gpu", "1", "--host", "h" * 2**21, status=2)
    assert "is larger than the limit of 1 MiB" in result.stderr


def test_the_largest_page_leads_to_the_rest():
    items = {f"{number:04}": number for number in range(paging.MAX_PAGE_SIZE + 1)}
    first, token = paging.page(items, api.ListInstancesRequest(page_size=paging.MAX_PAGE_SIZE))
    rest = paging.page(items, api.ListInstancesRequest(page_token=token))
    assert (len(first), rest) == (paging.MAX_PAGE_SIZE, ([paging.MAX_PAGE_SIZE], ""))
