import asyncio

import pytest

from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.inventory.v1 import inventory_service_pb2 as api
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, INSTANCE_STATUS_UNREACHABLE
from tests.support.services import info_of, refused, unknown_field


@pytest.fixture
def nowhere(tmp_path):
    return lambda name: f"unix:{tmp_path}/{name}"


async def add_peer(services, inventory, name, info, **fields):
    peer = await services.peer("watch", info=info)
    await inventory.add(peer.address, name, **fields)
    await inventory.when(name, lambda instance: instance.status == INSTANCE_STATUS_ONLINE)
    return peer


async def add_settled(inventory, address, name):
    await inventory.add(address, name)
    return await inventory.when(name, lambda instance: instance.status == INSTANCE_STATUS_UNREACHABLE)


async def test_filters(services, inventory):
    sized = info_of("nvidia", "H100", "570.86.15")
    sized.accelerators[0].nominal_memory_gb = 80
    await add_peer(services, inventory, "a", sized, fleet="lab")
    await add_peer(services, inventory, "b", info_of("nvidia", "H100NVL", "57.1"))
    await add_peer(services, inventory, "c", info_of("amd", "MI300X", "6.10.5"), fleet="lab")
    for filters, names in [
        ({"fleet": "lab"}, "ac"),
        ({"fleet": "default"}, "b"),
        ({"vendor": "NVIDIA"}, "ab"),
        ({"gpu": "h100"}, "a"),
        ({"gpu": "h100:80gb"}, "a"),
        ({"gpu": "h100:94gb"}, ""),
        ({"driver": "570"}, "a"),
        ({"driver": "57"}, "b"),
        ({"driver": "6.10.5"}, "c"),
        ({"driver": "6.1"}, ""),
        ({"driver": ".*"}, ""),
        ({"fleet": "lab", "vendor": "amd"}, "c"),
        ({"vendor": "amd", "gpu": "H100"}, ""),
    ]:
        assert await inventory.names(**filters) == list(names), filters


async def test_paging_skips_and_repeats_nothing_while_the_fleet_changes(inventory, nowhere):
    for name in "ecabd":
        await inventory.add(nowhere(name), name)
    first = await inventory.stub.ListInstances(api.ListInstancesRequest(page_size=2))
    await inventory.remove("b")
    rest = await inventory.stub.ListInstances(
        api.ListInstancesRequest(page_size=3, page_token=first.next_page_token)
    )
    assert [each.name for each in (*first.instances, *rest.instances)] == list("abcde")
    assert rest.next_page_token == ""


async def test_large_hosts_come_in_replies_that_a_default_client_takes(services, inventory):
    for name in "abcde":
        await add_peer(services, inventory, name, InstanceInfo(os="x" * 1_500_000))
    page = await inventory.stub.ListInstances(api.ListInstancesRequest(page_size=1000))
    assert (len(page.instances), bool(page.next_page_token)) == (2, True)
    watch = inventory.stub.WatchInstances(api.WatchInstancesRequest())
    steps = [await watch.read() for _ in range(5)]
    assert [(step.reset, len(step.instances), step.synced) for step in steps] == [
        (True, 1, False),
        *[(False, 1, False)] * 3,
        (False, 1, True),
    ]


@pytest.mark.parametrize(
    "fields", [{"page_size": -1}, {"page_size": 1001}, {"page_token": "junk"}, {"page_token": "é"}]
)
async def test_a_bad_page_is_refused(inventory, fields):
    async with refused("INVALID_ARGUMENT", next(iter(fields))):
        await inventory.names(**fields)


async def test_an_instance_is_found_by_name_or_id_and_its_id_is_not_used_again(inventory, nowhere):
    first = await inventory.add(nowhere("a"), "a")
    assert (await inventory.get(first.id)).name == "a"
    await inventory.remove(first.id)
    async with refused("NOT_FOUND", "'a'"):
        await inventory.get("a")
    async with refused("NOT_FOUND", "'a'"):
        await inventory.remove("a")
    second = await inventory.add(nowhere("a"), "a")
    assert (second.id != first.id, second.revision > first.revision) == (True, True)


async def test_bad_additions_change_nothing(inventory, nowhere):
    before = await add_settled(inventory, nowhere("a"), "a")
    for code, words, address, fields in [
        ("ALREADY_EXISTS", "named a", nowhere("b"), {"name": "a"}),
        ("ALREADY_EXISTS", "as a", nowhere("a"), {"name": "b"}),
        ("INVALID_ARGUMENT", "not a valid address", "no-port", {"name": "b"}),
        ("INVALID_ARGUMENT", "instance name", nowhere("b"), {"name": "b/../c"}),
        ("INVALID_ARGUMENT", "instance name", nowhere("b"), {"name": "b\n"}),
        ("INVALID_ARGUMENT", "instance name", nowhere("b"), {"name": "b" * 100_000}),
        ("INVALID_ARGUMENT", "fleet name", nowhere("b"), {"name": "b", "fleet": "\x1b[31m"}),
        ("INVALID_ARGUMENT", "request id", nowhere("b"), {"name": "b", "request_id": "r" * 129}),
        ("RESOURCE_EXHAUSTED", "larger", nowhere("b"), {"name": "b" * 2**21}),
    ]:
        async with refused(code, words):
            await inventory.add(address, **fields)
    assert (await inventory.names(), await inventory.get("a")) == (["a"], before)


async def test_of_many_at_once_only_one_gets_a_name(inventory, nowhere):
    results = await asyncio.gather(
        *(inventory.add(nowhere(n), "a") for n in range(10)), return_exceptions=True
    )
    assert sum(not isinstance(result, Exception) for result in results) == 1


async def test_hosts_with_one_awkward_host_name_get_names_of_their_own(services, inventory):
    peers = [await services.peer("get", info=info_of(hostname="<Lab PC>")) for _ in range(2)]
    assert [(await inventory.add(peer.address)).name for peer in peers] == ["Lab-PC", "Lab-PC-2"]
    old = await services.peer()
    assert (await inventory.add(old.address)).name == f"127.0.0.1-{old.address.port}"


async def test_a_retry_gets_the_first_reply_even_after_a_restart(services, inventory, nowhere):
    added = await inventory.add(nowhere("a"), "a", request_id="add")
    await inventory.remove("a", request_id="remove")
    await inventory.add(nowhere("a"), "a")
    await inventory.stop()
    inventory = await services.inventory()
    assert await inventory.add(nowhere("a"), "a", request_id="add") == added
    await inventory.remove("a", request_id="remove")
    assert await inventory.names() == ["a"]
    async with refused("INVALID_ARGUMENT", "another request"):
        await inventory.add(nowhere("b"), "b", request_id="add")


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer ", "Basic {token}", "{token}"])
async def test_every_write_needs_the_admin_token(inventory, nowhere, header):
    await inventory.add(nowhere("a"), "a")
    metadata = [("authorization", header.format(token=inventory.token))] if header else []
    for method, request in [
        (inventory.stub.AddInstance, api.AddInstanceRequest(address=nowhere("b"), name="b")),
        (inventory.stub.RemoveInstance, api.RemoveInstanceRequest(name="a")),
        (inventory.stub.AcceptInstanceChanges, api.AcceptInstanceChangesRequest(name="a")),
    ]:
        async with refused("UNAUTHENTICATED", "token"):
            await method(request, metadata=metadata)
    assert await inventory.names() == ["a"]


async def test_a_newer_client_may_read_with_new_fields_but_not_write(inventory, nowhere):
    request = api.AddInstanceRequest(address=nowhere("a"), name="a")
    request.MergeFromString(unknown_field())
    async with refused("FAILED_PRECONDITION", "nothing was changed"):
        await inventory.stub.AddInstance(request, metadata=inventory.admin)
    assert not (
        await inventory.stub.ListInstances(api.ListInstancesRequest.FromString(unknown_field()))
    ).instances


async def test_a_write_that_an_older_shim_lacks_is_refused(services, inventory):
    await inventory.add((await services.peer("get")).address, "old")
    async with refused("FAILED_PRECONDITION", "too old"):
        request = api.AcceptInstanceChangesRequest(name="old")
        await inventory.stub.AcceptInstanceChanges(request, metadata=inventory.admin)


async def test_a_watch_sends_the_fleet_and_then_each_change(services, inventory):
    peer = await add_peer(services, inventory, "a", info_of(driver="570.86.15"))
    everything = inventory.stub.WatchInstances(api.WatchInstancesRequest())
    only_570 = inventory.stub.WatchInstances(api.WatchInstancesRequest(driver="570"))
    first = await everything.read()
    assert (first.reset, first.synced, await only_570.read()) == (True, True, first)
    peer.report(info_of(driver="580.82.07"))
    change = await everything.read()
    assert (change.reset, change.instances[0].gpu_driver.version) == (False, "580.82.07")
    assert (await only_570.read()).removed_ids == [first.instances[0].id]
    await inventory.remove("a")
    assert (await everything.read()).removed_ids == [first.instances[0].id]


async def test_a_watch_resumes_or_says_that_it_starts_afresh(services, inventory, nowhere, monkeypatch):
    monkeypatch.setattr("gpufleet_inventory.store.instance_cache.REMEMBERED_REMOVALS", 1)

    async def first_step(token=""):
        return await inventory.stub.WatchInstances(api.WatchInstancesRequest(resume_token=token)).read()

    async def resume(token):
        step = await first_step(token)
        return step.reset, [each.name for each in step.instances], list(step.removed_ids)

    a, _b, _c = [await add_settled(inventory, nowhere(name), name) for name in "abc"]
    token = (await first_step()).resume_token
    await inventory.remove("a")
    await add_settled(inventory, nowhere("d"), "d")
    assert await resume(token) == (False, ["d"], [a.id])
    await inventory.remove("b")
    assert await resume(token) == (True, ["c", "d"], [])
    assert await resume("junk") == (True, ["c", "d"], [])
    token = (await first_step()).resume_token
    await inventory.stop()
    inventory = await services.inventory()
    assert await resume(token) == (True, ["c", "d"], [])
