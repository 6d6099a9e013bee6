"""Offers through a real inventory, gateway and CLI."""

import asyncio

from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_UNREACHABLE
from tests.support.offers import cards, host


async def add(services, inventory, name, accelerators, **fields):
    peer = await services.peer("watch", info=host(name, accelerators).info)
    await inventory.add(peer.address, name, **fields)
    await inventory.when(name, lambda instance: instance.HasField("info"))
    return peer


async def test_the_gateway_pages_and_follows_changes(services, inventory):
    http = (await services.gateway(inventory.address)).http
    peers = {name: await add(services, inventory, name, cards(4)) for name in "abc"}

    async def get(**query):
        return (await http.get("/v1/offers", params=query)).json()

    first = await get(gpu="h100:2..", page_size=2)
    rest = await get(gpu="h100:2..", page_token=first["next_page_token"])
    assert [[each["instance"] for each in page["offers"]] for page in (first, rest)] == [["a", "b"], ["c"]]
    gpu = {"vendor": "nvidia", "name": "H100", "nominal_memory_gb": 80, "count": 2, "sharing": "SHARING_NONE"}
    assert (rest["offers"][0]["gpu"], rest["offers"][0]["available"], rest["next_page_token"]) == (gpu, 4, "")

    await inventory.remove("a")
    peers["b"].report(InstanceInfo())
    await inventory.when("b", lambda instance: not instance.info.accelerators)
    await peers["c"].stop()
    await inventory.when("c", lambda instance: instance.status == INSTANCE_STATUS_UNREACHABLE)
    reply = await get()
    assert reply["offers"] == []
    assert [(each["instance"], each["reasons"][0]["code"]) for each in reply["near_misses"]] == [
        ("c", "unavailable")
    ]
    for query, words in (({"gpu": "16G"}, "Write 16GB"), ({"page_token": "x"}, "page_token")):
        refusal = await http.get("/v1/offers", params=query)
        assert (refusal.status_code, words in refusal.text) == (400, True)


async def test_the_command(services, inventory, shell):
    await add(services, inventory, "a", cards(8), fleet="lab", simulated=True)
    await add(services, inventory, "b", cards(2, "L4", 24), fleet="edge")
    shell.environment["GPUFLEET_SERVER"] = str(inventory.address)
    table, missed = await asyncio.gather(
        asyncio.to_thread(shell.run, "offer", "--gpu", "24gb..", "--cpu", "16"),
        asyncio.to_thread(shell.json, "offer", "--fleet", "labs"),
    )
    assert table.stdout.splitlines() == [
        "INSTANCE  FLEET  GPU          AVAILABLE  CPUS  MEMORY   NOTES",
        "a         lab    H100:80GB:2  8          16    128 GiB  simulated",
        "b         edge   L4:24GB:1    2          32    256 GiB",
    ]
    assert missed["offers"] == []
    assert missed["hints"] == ["No fleet named 'labs' has a supported accelerator. Did you mean lab?"]


def test_a_bad_spec_is_refused_with_no_inventory_there(shell):
    assert "'A100::2', at character 6" in shell.run("offer", "--gpu", "A100::2", status=2).stderr
