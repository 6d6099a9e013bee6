"""A shim reports its volumes, and takes back what it made under an earlier id."""

import asyncio
import json
import shutil

import pytest

from gpufleet.common.v1 import project_pb2 as pb
from gpufleet.common.v1.usage_pb2 import ACCELERATOR_STATE_BUSY, UnadoptedProject, Volume
from gpufleet.shim.v1.workload_service_pb2 import StreamLogsRequest
from tests.support.containers import FOREVER, project, service
from tests.support.services import refused

pytestmark = [pytest.mark.xdist_group("docker"), pytest.mark.shim_only]

APP = "demo-app-1"
DATA = Volume(name="demo_data", project="demo")


def stack(*more, version=1):
    script = f"echo started >>/data/starts; cat /data/starts; {FOREVER}"
    settings = {"Binds": ["demo_data:/data"], "NetworkMode": "demo_default"}
    app = service(script=script, gpus=1, host=settings, config={"Env": [f"V={version}"]})
    volumes, networks = [pb.EngineResource(name="demo_data")], [pb.EngineResource(name="demo_default")]
    return project(app, *more, volumes=volumes, networks=networks)


def new_id(state_dir):
    (state_dir / "shim.id").write_text("1" * 32)


async def printed(shim, lines):
    call, text = shim.stub.StreamLogs(StreamLogsRequest(project="demo", services=["app"], follow=True)), b""
    while text.count(b"\n") < lines:
        text += (await call.read()).log.data
    call.cancel()
    return text


async def test_volumes_are_reported_as_they_come_and_go(shim, engine):
    async def volumes():
        return list((await shim.facts()).usage.volumes)

    engine.api("POST", "/volumes/create", {"Name": "someone-elses"})
    await shim.apply(stack())
    assert await volumes() == [DATA]
    await shim.remove(volumes=True)
    assert await volumes() == []
    await shim.apply(stack())
    await shim.remove()
    assert await volumes() == [DATA]
    engine.api("DELETE", "/volumes/demo_data")
    await shim.until_facts(lambda facts: not facts.usage.volumes)


async def test_a_container_tells_whether_it_mounts_data(shim, tmp_path):
    bound = service("bound", host={"Binds": [f"{tmp_path}:/data"]})
    await shim.apply(stack(bound, service("scratch", host={"Tmpfs": {"/data": ""}})))
    containers = (await shim.facts()).usage.containers
    told = {one.service: one.has_volumes for one in containers if one.HasField("has_volumes")}
    assert told == {"app": True, "bound": True, "scratch": False}


@pytest.mark.parametrize(("lose_id", "action"), [(new_id, "keep"), (shutil.rmtree, "recreate")])
async def test_what_was_made_under_an_earlier_id_is_adopted(start_shim, host, engine, lose_id, action):
    shim, wanted = await start_shim(host, engine.url), stack(service("done", "true"))
    [gpu] = (await shim.apply(wanted)).gpus[APP]
    old_id = (await shim.facts()).info.shim_id
    # Its image carries the labels of one of the shim's containers.
    engine.api("POST", "/commit", {}, container=APP, repo="copy", pause=0)
    engine.api("POST", "/containers/create", {"Image": "copy"}, name="theirs")
    await shim.stop()
    lose_id(shim.state_dir)

    shim = await start_shim(host, engine.url)
    usage = (await shim.until_facts(lambda facts: not facts.usage.containers_unknown)).usage
    left = UnadoptedProject(name="demo", shim_id=old_id, containers=[APP, "demo-done-1"], volumes=[DATA.name])
    assert (list(usage.unadopted_projects), [*usage.containers, *usage.volumes]) == ([left], [])
    assert await shim.holders() == {gpu: [APP]}
    async with refused("ALREADY_EXISTS", "gpufleet host adopt"):
        await shim.apply(wanted)

    await shim.adopt(old_id)
    usage = (await shim.facts()).usage
    assert (list(usage.unadopted_projects), len(usage.containers), list(usage.volumes)) == ([], 2, [DATA])
    assert [use.accelerator_id for use in usage.accelerators if use.state == ACCELERATOR_STATE_BUSY] == [gpu]
    await shim.stop()

    shim = await start_shim(host, engine.url)
    assert await printed(shim, 1) == b"started\n"
    assert (await shim.apply(wanted)).actions[APP] == action
    starts = 1 if action == "keep" else 2
    assert (await printed(shim, starts), await shim.holders()) == (b"started\n" * starts, {gpu: ["demo"]})
    await shim.remove(volumes=True)
    assert (engine.names(), engine.networks(), engine.volumes()) == (["theirs"], [], [])


async def test_no_gpu_is_idle_before_or_during_an_adoption(start_shim, host, engine):
    shim, gpus = await start_shim(host, engine.url), set()
    for name in ("one", "two"):
        app = service(gpus=1, host={"RestartPolicy": {"Name": "always"}})
        gpus.update((await shim.apply(project(app, name=name))).gpus[f"{name}-app-1"])
    old_id = (await shim.facts()).info.shim_id
    await shim.stop()
    engine.api("POST", "/containers/two-app-1/stop", t=0)
    shutil.rmtree(shim.state_dir)

    shim = await start_shim(host, engine.url)
    await shim.until_facts(lambda facts: not facts.usage.containers_unknown)
    assert (await shim.holders()).keys() == gpus
    adopting = asyncio.create_task(shim.adopt(old_id))
    while not adopting.done():
        assert (await shim.holders()).keys() == gpus
    await adopting
    assert sorted((await shim.holders()).values()) == [["one"], ["two"]]


@pytest.mark.parametrize("keeps_journal", [True, False])
async def test_a_deploy_that_was_cut_short_under_an_earlier_id(start_shim, host, engine, keeps_journal):
    shim = await start_shim(host, engine.url)
    await shim.apply(stack())
    old_id, old = (await shim.facts()).info.shim_id, engine.inspect(APP)
    await shim.stop()
    # What a shim leaves if it is killed after it has started a replacement.
    replacement = old["Config"] | {"HostConfig": old["HostConfig"]}
    engine.api("POST", "/containers/create", replacement, name=f"{APP}.gpufleet-new")
    engine.api("POST", f"/containers/{APP}/stop")
    engine.api("POST", f"/containers/{APP}.gpufleet-new/start")
    journal = {name: [old["Id"]] for name in ("before", "outgoing", "stopped")}
    journal |= {"resources": [], "started": [], "settings": {}, "succeeded": False}
    (shim.state_dir / "containers/demo.json").write_text(json.dumps(journal))
    (new_id if keeps_journal else shutil.rmtree)(shim.state_dir)

    shim = await start_shim(host, engine.url)
    await shim.remove()
    assert len(engine.names()) == 2
    await shim.adopt(old_id)
    if not keeps_journal:
        await shim.apply(stack(version=2))
    now = engine.inspect(APP)
    assert (engine.names(), now["State"]["Running"], now["Id"] == old["Id"]) == ([APP], True, keeps_journal)


@pytest.mark.parametrize(("shim_ids", "words"), [(["gpu-1"], "no shim id"), (["a" * 32] * 65, "at most 64")])
async def test_only_shim_ids_are_adopted(shim, shim_ids, words):
    async with refused("INVALID_ARGUMENT", words):
        await shim.adopt(*shim_ids)
