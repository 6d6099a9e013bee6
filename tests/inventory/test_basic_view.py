"""The basic view of instances, through gRPC, the gateway, the Python client and the fleet's table."""

import asyncio
import json
import zlib

import pytest

from gpufleet.client import Client
from gpufleet.inventory.v1 import inventory_service_pb2 as api
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_VIEW_BASIC, INSTANCE_VIEW_FULL, Instance
from gpufleet_cli.text import fleet as fleet_text
from gpufleet_gateway import encoding
from gpufleet_inventory.hosts import basic_view, queries
from gpufleet_rpc.json_form import to_dict
from gpufleet_sim import fleet
from tests.support import every_kind
from tests.support.services import info_of, refused

BASIC = "view=INSTANCE_VIEW_BASIC"


@pytest.fixture
async def peer(services, inventory):
    peer = await services.peer("watch", info=info_of(count=8))
    await inventory.add(peer.address, "a")
    await inventory.when("a", lambda instance: instance.HasField("info"))
    return peer


@pytest.fixture
async def http(services, inventory):
    return (await services.gateway(inventory.address)).http


def watch(inventory, **fields):
    return inventory.stub.WatchInstances(api.WatchInstancesRequest(**{"view": INSTANCE_VIEW_BASIC} | fields))


def test_the_table_is_the_same_from_either_view(tmp_path):
    for instance in every_kind.instances(tmp_path):
        basic = basic_view.of(instance)
        assert not basic.info.accelerators
        assert fleet_text.row(basic, verbose=True) == fleet_text.row(instance, verbose=True)


@pytest.mark.parametrize("model", fleet.SERVERS[-2:], ids=lambda model: model.name)
def test_a_server_is_one_group_in_a_fifth_of_the_bytes(model, tmp_path):
    snapshot = model.build(tmp_path).detect()
    full = Instance(info=snapshot.info, health=snapshot.health, usage=snapshot.usage)
    basic = basic_view.of(full)
    [group] = basic.accelerator_summary.groups
    assert (group.count, [usage.count for usage in group.usage_groups], group.ids) == (8, [8], [])
    assert 5 * basic.ByteSize() < full.ByteSize()
    assert 5 * len(encoding.dump(to_dict(basic))) < len(encoding.dump(to_dict(full)))


async def test_the_default_is_the_full_view(inventory, peer):
    full = await inventory.get("a")
    assert await inventory.instances() == await inventory.instances(view=INSTANCE_VIEW_FULL) == [full]
    assert "accelerator_summary" not in to_dict(full)
    [basic] = await inventory.instances(view=INSTANCE_VIEW_BASIC, gpu="H100")
    assert (basic.id, basic.revision, basic.gpu_driver) == (full.id, full.revision, full.gpu_driver)
    [group] = basic.accelerator_summary.groups
    assert (group.count, group.accelerator.name, basic.info.hostname) == (8, "H100", "")
    assert await inventory.instances(view=INSTANCE_VIEW_BASIC, gpu="H200") == []


async def test_a_watcher_gets_only_changes_of_the_basic_view(inventory, peer):
    steps, filtered = watch(inventory), watch(inventory, driver="570")
    first = await steps.read()
    assert first == await filtered.read()
    peer.report(info_of(count=8, hostname="renamed"))
    for step in (await steps.read(), await filtered.read()):
        assert (list(step.instances), step.removed_ids, step.synced) == ([], [], True)
    assert (await inventory.instances(view=INSTANCE_VIEW_BASIC))[0].revision > first.instances[0].revision
    peer.report(info_of(count=8, driver="580.82.07"))
    change = await steps.read()
    assert [instance.gpu_driver.version for instance in change.instances] == ["580.82.07"]
    assert (await filtered.read()).removed_ids == [first.instances[0].id]
    assert await watch(inventory, resume_token=first.resume_token).read() == change
    await inventory.remove("a")
    assert (await steps.read()).removed_ids == [first.instances[0].id]


async def test_a_token_from_the_other_view_starts_afresh(inventory, peer):
    basic = await watch(inventory).read()
    full = await watch(inventory, view=INSTANCE_VIEW_FULL, resume_token=basic.resume_token).read()
    assert (full.reset, list(full.instances)) == (True, [await inventory.get("a")])
    assert await watch(inventory, resume_token=full.resume_token).read() == basic


async def test_an_unknown_view_is_refused(inventory, http):
    async with refused("INVALID_ARGUMENT", "no view 7. Use INSTANCE_VIEW_BASIC"):
        await inventory.instances(view=7)
    async with refused("INVALID_ARGUMENT", "no view 7"):
        await watch(inventory, view=7).read()
    for path in ("instances?view=short", "instances?view=7", "instances:watch?view=short"):
        response = await http.get(f"/v1/{path}")
        assert (response.status_code, "view" in response.json()["message"]) == (400, True)


async def test_the_gateway_remembers_each_view_by_itself(inventory, peer, http, monkeypatch):
    [full], [basic] = await inventory.instances(), await inventory.instances(view=INSTANCE_VIEW_BASIC)
    converted = []
    monkeypatch.setattr(encoding, "to_dict", lambda message: converted.append(message) or to_dict(message))
    for _ in range(2):
        assert (await http.get("/v1/instances")).json()["instances"] == [to_dict(full)]
        assert (await http.get(f"/v1/instances?{BASIC}")).json()["instances"] == [to_dict(basic)]
    assert sum(isinstance(message, Instance) for message in converted) == 2


async def test_the_gateway_compresses_only_for_those_who_accept_it(peer, http):
    plain = await http.get("/v1/instances", headers={"accept-encoding": "identity"})
    packed = await http.get("/v1/instances", headers={"accept-encoding": "gzip"})
    assert (plain.headers.get("content-encoding"), packed.headers["content-encoding"]) == (None, "gzip")
    assert packed.content == plain.content
    assert 3 * packed.num_bytes_downloaded < plain.num_bytes_downloaded


async def test_compression_holds_back_no_event_of_a_watch(peer, http):
    unpacker = zlib.decompressobj(wbits=31)
    async with http.stream("GET", f"/v1/instances:watch?{BASIC}") as response:
        chunks = response.aiter_raw()
        for version, next_version in (("570.86.15", "2"), ("2", "3"), ("3", "4")):
            event = b""
            while not event.endswith(b"\n\n"):
                event += unpacker.decompress(await anext(chunks))
            [instance] = json.loads(event.partition(b"data: ")[2])["instances"]
            assert (instance["gpu_driver"]["version"], instance["info"]["accelerators"]) == (version, [])
            peer.report(info_of(driver=next_version))


async def test_the_python_client_takes_a_view(inventory, peer):
    def ask():
        with Client(str(inventory.address)) as client:
            return [
                list(client.list_instances(view=INSTANCE_VIEW_BASIC)),
                list(next(client.watch_instances(view=INSTANCE_VIEW_BASIC)).instances),
                next(client.follow_instances(view=INSTANCE_VIEW_BASIC)),
            ]

    assert await asyncio.to_thread(ask) == [await inventory.instances(view=INSTANCE_VIEW_BASIC)] * 3


async def test_only_the_text_table_asks_for_it_and_an_inventory_may_ignore_that(peer, run, monkeypatch):
    forms = [("-v",), ("-o", "json"), ("-o", "csv")]
    printed, views = [(await run("fleet", *form)).output for form in forms], []
    monkeypatch.setattr(queries, "_is_basic", lambda request: views.append(request.view))
    assert [(await run("fleet", *form)).output for form in forms] == printed
    assert views == [INSTANCE_VIEW_BASIC, INSTANCE_VIEW_FULL, INSTANCE_VIEW_FULL]
    assert "H100:?:8" in printed[0]
