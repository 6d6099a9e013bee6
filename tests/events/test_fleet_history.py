"""Through real shims, the inventory, the gateway and the CLI."""

import asyncio
import json

from gpufleet.inventory.v1.token_service_pb2 import ROLE_ADMIN
from gpufleet_sim.nvidia import add_nvidia
from tests.support.events import add_host, has_problem
from tests.support.services import info_of, refused
from tests.support.waiting import eventually


async def test_an_upgrade_is_one_event_and_reaches_an_open_page(services, inventory, story, tree):
    await add_host(services, inventory, tree, driver="570.172.08")
    http = (await services.gateway(inventory.address)).http
    async with http.stream("GET", "/v1/events:watch?instance=one") as stream:
        lines = stream.aiter_lines()
        place = (await anext(lines)).removeprefix("id: ")
        add_nvidia(tree, count=2, driver="580.82.07")
        [pushed] = json.loads((await anext(x async for x in lines if "driver_changed" in x))[6:])["events"]
    assert (pushed["from_value"], pushed["to_value"], pushed["vendor"]) == (
        "570.172.08",
        "580.82.07",
        "nvidia",
    )
    assert await story.kinds() == ["host_added", "driver_changed"]

    async with http.stream("GET", "/v1/events:watch", headers={"Last-Event-ID": place}) as stream:
        assert pushed["id"] in await anext(x async for x in stream.aiter_lines() if "driver_changed" in x)
    assert (await http.get("/v1/events", params={"since_time": pushed["time"]})).json()["events"] == [pushed]
    for query in ("since_time=yesterday", "page_token=x", "page_token=YWZ0ZXI6eA", "page_size=-1"):
        assert (await http.get(f"/v1/events?{query}")).status_code == 400
    assert (await http.get("/v1/events?since_time=9999-01-01T00:00:00Z")).json()["events"] == []


async def test_a_rough_upgrade_is_still_one_driver_event(services, inventory, story, tree):
    shim = await add_host(services, inventory, tree, driver="570.172.08")
    add_nvidia(tree, count=2, driver="570.172.08", library_version="580.82")
    await inventory.when("one", has_problem("driver_library_mismatch"))
    tree.add_tool("usr/bin/nvidia-smi", "exit 99")
    await inventory.when("one", has_problem("probe_failed"))
    await shim.stop()
    await story.until("host_unreachable")
    await inventory.stop()
    add_nvidia(tree, count=2, driver="580.82.07")
    await services.shim(tree)
    await services.inventory(inventory.address)
    await story.until("host_back")

    [changed] = await story.events("driver_changed")
    assert (changed.from_value, changed.to_value) == ("570.172.08", "580.82.07")
    assert "driver_library_mismatch" in (await story.events("health_changed"))[0].message
    assert not await story.events("gpu_lost", "gpu_back", "gpu_added", "gpu_removed")


async def test_a_gpu_is_lost_and_back_under_its_hardware_id(services, inventory, story, tree):
    await add_host(services, inventory, tree)
    uuid = (await inventory.get("one")).info.accelerators[1].hardware_id
    add_nvidia(tree, count=2, lost=(1,))
    await story.until("gpu_lost")
    add_nvidia(tree, count=2)
    await story.until("gpu_back")
    told = await story.events("gpu_lost", "gpu_back", "gpu_added", "gpu_removed")
    assert [(each.kind, each.accelerators) for each in told] == [("gpu_lost", [uuid]), ("gpu_back", [uuid])]


async def test_holds_and_cordons_say_by_whom(services, inventory, story, tree, client, run):
    await add_host(services, inventory, tree)
    _, secret = await asyncio.to_thread(client.create_token, "ci", role=ROLE_ADMIN)
    held = json.loads((await run("allocate", "--gpu", "1", "--owner", "lab", "-o", "json")).stdout)
    await run("release", held["id"], GPUFLEET_TOKEN=secret)
    await run("allocate", "--gpu", "2", "--owner", "batch", "--expires", "0.5s")
    await story.until("expired")
    await asyncio.to_thread(client.cordon, "one", reason="new fans")
    await run("host", "uncordon", "one", GPUFLEET_TOKEN=secret)
    await inventory.remove("one")

    listed = (await run("events", "--host", "one", "--since", "7d", "-o", "json")).stdout
    events = json.loads(listed)["events"]
    assert [(each["kind"], each["actor"]["owner"], each["actor"]["token_name"]) for each in events] == [
        ("host_added", "", "admin"),
        ("allocated", "lab", "admin"),
        ("released", "lab", "ci"),
        ("allocated", "batch", "admin"),
        ("expired", "batch", ""),
        ("cordoned", "", "admin"),
        ("uncordoned", "", "ci"),
        ("host_removed", "", "admin"),
    ]
    assert (events[2]["allocation_id"], events[2]["accelerators"]) == (held["id"], held["accelerator_ids"])
    assert not any(each in listed for each in (secret, inventory.token, "VISIBLE_DEVICES"))
    table = (await run("events", "-n", "6")).stdout.splitlines()
    assert (len(table), "lab (token ci)" in table[1], "new fans" in table[4]) == (7, True, True)
    assert "No host named 'two'" in (await run("events", "--host", "two", status=1)).stderr
    assert "like 90s" in (await run("events", "--since", "lately", status=2)).stderr
    assert (await run("events", "--since", "999999w", "-n", "0")).stdout == "No events.\n"


async def test_a_hosts_text_stays_text(services, inventory, story, run):
    peer = await services.peer("watch")
    await inventory.add(peer.address, "one")
    await inventory.when("one", lambda now: now.gpu_driver.version)
    peer.report(info_of(driver="<b>\x1b[2J\n=1+1" + "9" * 2000))
    event = await story.until("driver_changed")
    assert event.to_value.startswith("<b>") and (event.to_value + event.message).isprintable()
    assert event.ByteSize() < 1000
    assert len((await run("events")).stdout.splitlines()) == 3


async def test_a_failed_transaction_stores_neither_change_nor_event(services, inventory, story, db):
    peer = await services.peer("watch")
    # The first is written before the events, the second is theirs, and the third comes after.
    for write in ("INSERT ON instance", "INSERT ON event", "UPDATE ON counter"):
        with db.full(write):
            async with refused("UNAVAILABLE", "disk full"):
                await inventory.add(peer.address, "one")
        assert db.execute("SELECT id FROM instance UNION SELECT id FROM event") == []
    await inventory.add(peer.address, "one")
    assert [(each.sequence, each.kind) for each in await story.events()] == [(1, "host_added")]


async def test_following_outlasts_a_restart_and_misses_nothing(services, inventory, story, shell):
    peer = await services.peer("watch")
    await inventory.add(peer.address, "one")
    await inventory.when("one", lambda now: now.gpu_driver.version)
    following = shell.start("events", "-f", "--server", str(inventory.address))
    await eventually(lambda: "host_added" in following.stdout)
    await inventory.stop()
    peer.report(info_of(driver="580.82.07"))
    await services.inventory(inventory.address)
    await eventually(lambda: "580.82.07" in following.stdout)
    assert (following.stdout.count("host_added"), following.stdout.count("driver_changed")) == (1, 1)
