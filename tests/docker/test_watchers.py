"""A service that only watches GPUs gets them, and holds none."""

import pytest

from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.user_pb2 import Requester, User
from gpufleet.shim.v1.workload_service_pb2 import AllocateRequest
from gpufleet_sim.nvidia import add_nvidia
from tests.support.containers import project, service
from tests.support.services import refused

pytestmark = [pytest.mark.xdist_group("docker"), pytest.mark.shim_only]

APP = "demo-app-1"
MONITOR = project(service(gpus="all", watch_only=True))


def given(engine):
    return engine.inspect(APP)["HostConfig"]["DeviceRequests"][0]["DeviceIDs"]


async def test_it_gets_gpus_that_others_hold_and_blocks_nobody(start_shim, host, engine):
    shim = await start_shim(host, engine.url)
    ids = await shim.gpu_ids()
    await shim.stub.Allocate(AllocateRequest(allocation_id="a1", gpu=GpuRequest(accelerator_ids=["0"])))
    news = await shim.apply(MONITOR)
    assert (given(engine), news.gpus, "holds none" in news.notes) == (ids, {APP: set()}, True)
    await shim.stop()

    shim = await start_shim(host, engine.url)
    await shim.apply(project(service(gpus=3), name="work"))
    assert await shim.holders() == {ids[0]: ["a1"]} | {one: ["work"] for one in ids[1:]}
    assert (await shim.apply(MONITOR)).actions == {APP: "keep"}


async def test_the_plan_says_what_all_holds_and_the_mark_gives_that_back(shim, engine):
    holder = project(service(gpus="all"))
    notes = (await shim.apply(holder)).notes
    assert "app holds all 4 GPUs" in notes and "count: 1" in notes and "x-gpu-watch" in notes
    assert len(await shim.holders()) == 4
    [step] = (await shim.apply(MONITOR)).steps
    assert (step.reason, await shim.holders()) == ("watch_only changed", {})
    await shim.apply(project(service(gpus=1), name="work"))
    async with refused("RESOURCE_EXHAUSTED", "work"):
        await shim.apply(holder)


async def test_its_process_is_no_holder_and_no_stranger(start_shim, host, engine):
    shim = await start_shim(host, engine.url)
    ids = await shim.gpu_ids()
    await shim.apply(MONITOR)
    await shim.stub.Allocate(AllocateRequest(allocation_id="a1", gpu=GpuRequest(accelerator_ids=["0"])))
    await shim.stop()
    add_nvidia(host, count=4, busy=[0, 1, 2])
    for pid in sorted(path.name for path in (host.root / "proc").glob("[0-9]*"))[:2]:
        host.write(f"proc/{pid}/cgroup", f"0::/system.slice/docker-{engine.inspect(APP)['Id']}.scope")
    shim = await start_shim(host, engine.url)
    facts = await shim.until_facts(lambda facts: facts.usage.containers)
    assert [len(use.holders) for use in facts.usage.accelerators] == [1, 0, 1, 0]
    assert ((await shim.holders())[ids[0]], list(facts.info.problems)) == (["a1"], [])


async def test_a_user_needs_a_grant_and_no_gpu_of_their_limit(shim, engine):
    watcher = project(service(gpus="all", watch_only=True, host={"NetworkMode": "none"}))
    async with refused("PERMISSION_DENIED", "--grant watch_only"):
        await shim.apply(watcher, requester=Requester(user=User(name="alice")))
    await shim.apply(watcher, requester=Requester(user=User(name="alice", grants=["watch_only"])))
    assert (len(given(engine)), await shim.holders()) == (4, {})
