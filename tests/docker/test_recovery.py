"""The holds follow the engine, through whatever happens to the shim, to Docker and to the host."""

import asyncio
import contextlib
import signal

import grpc
import pytest

from gpufleet.common.v1 import project_pb2 as pb
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.shim.v1.workload_service_pb2 import AllocateRequest
from gpufleet_rpc import channels
from gpufleet_rpc.addresses import UnixAddress
from gpufleet_sim.amd import KFD_NODES, add_amd
from tests.support.containers import Caller, make_nodes, project, service
from tests.support.docker import BUSYBOX
from tests.support.services import refused
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("docker"), pytest.mark.shim_only]

APP = "demo-app-1"
ALWAYS = {"RestartPolicy": {"Name": "always"}}


def is_running(engine, name):
    return engine.inspect(name)["State"]["Running"]


def start_by_hand(engine, name, image=BUSYBOX, **host):
    body = {"Image": image, "Cmd": ["sleep", "600"], "HostConfig": {"NetworkMode": "host"} | host}
    engine.api("POST", "/containers/create", body, name=name)
    engine.api("POST", f"/containers/{name}/start")


async def test_gpus_go_back_only_when_a_container_is_gone_for_good(shim, engine):
    ids = await shim.gpu_ids()
    await shim.apply(project(service("once", gpus=["0"]), service("ever", gpus=["1"], host=ALWAYS)))
    for name in ("demo-ever-1", "demo-once-1"):
        engine.api("POST", f"/containers/{name}/kill")
    await shim.until_holders({ids[1]: ["demo"]})
    facts = await shim.facts()
    assert [(each.state, each.exit_code) for each in facts.usage.containers] == [("exited", 137)] * 2

    await shim.stub.Allocate(AllocateRequest(allocation_id="a1", gpu=GpuRequest(accelerator_ids=["0"])))
    engine.api("POST", "/containers/demo-once-1/start")
    await shim.until_holders({ids[0]: ["a1", "demo"], ids[1]: ["demo"]})
    for name in engine.names():
        engine.api("DELETE", f"/containers/{name}", force=1)
    await shim.until_holders({ids[0]: ["a1"]})


async def test_a_container_that_fails_holds_until_its_retries_are_spent(shim, engine):
    retrying = {"RestartPolicy": {"Name": "on-failure", "MaximumRetryCount": 1}}
    await shim.apply(project(service(script="exit 1", gpus=1, host=retrying)))
    await shim.until_holders({})
    assert (engine.inspect(APP)["RestartCount"], is_running(engine, APP)) == (1, False)


async def test_other_peoples_containers_hold_what_they_were_given(shim, engine):
    ids = await shim.gpu_ids()
    await shim.apply(project(service(gpus=["3"])))
    # Its image carries the labels of one of the shim's own containers.
    engine.api("POST", "/commit", {}, container=APP, repo="copy", pause=0)
    start_by_hand(engine, "theirs", "copy", DeviceRequests=[{"Count": 2, "Capabilities": [["gpu"]]}])
    await shim.until_holders({ids[0]: ["theirs"], ids[1]: ["theirs"], ids[3]: ["demo"]})
    async with refused("RESOURCE_EXHAUSTED", "theirs"):
        await shim.run(service(gpus=2))
    await shim.remove()
    engine.api("POST", "/containers/theirs/kill")
    await shim.until_holders({})
    assert engine.names() == ["theirs"]


async def test_a_power_cut(start_shim, host, engine):
    shim = await start_shim(host, engine.url)
    ids = await shim.gpu_ids()
    await shim.apply(project(service("once", gpus=["0"]), service("ever", gpus=["1"], host=ALWAYS)))
    engine.stop()
    try:
        await shim.until_problem("docker_unreachable")
        await shim.stop()
        shim = await start_shim(host, engine.url)
        await shim.until_problem("docker_unreachable")
        async with refused("FAILED_PRECONDITION", "Cannot reach Docker"):
            await shim.run(service(gpus=1))
        assert await shim.holders() == {ids[0]: ["demo"], ids[1]: ["demo"]}
    finally:
        engine.start()
    await shim.until_holders({ids[1]: ["demo"]})
    await shim.until_problem("docker_unreachable", present=False)


@pytest.mark.parametrize("reboot", ["stop", "shut_down"])
async def test_what_docker_fails_to_restart_is_started_unless_someone_stopped_it(
    start_shim, host, engine, reboot
):
    def running():
        return {name.split("-")[1] for name in engine.names() if is_running(engine, name)}

    def failures(facts):
        return [each for each in facts.info.problems if each.code == "container_restart_failed"]

    policies = {"a": "always", "b": "unless-stopped", "stopped": "always", "once": "no"}
    host.write("dev/nvidia-uvm")
    make_nodes(host)
    shim = await start_shim(host, engine.url)
    each = [service(name, gpus=1, host={"RestartPolicy": {"Name": policies[name]}}) for name in policies]
    await shim.apply(project(*each))
    engine.api("POST", "/containers/demo-stopped-1/stop")
    await shim.until_facts(lambda facts: facts.usage.containers[-1].state == "exited")

    await asyncio.to_thread(getattr(engine, reboot))
    await shim.stop()
    away = (host.root / "dev/nvidia-uvm").rename(host.root / "away")
    engine.start()
    shim = await start_shim(host, engine.url)
    found = failures(await shim.until_problem("container_restart_failed"))
    assert [each.message.split()[0] for each in found] == ["demo-a-1", "demo-b-1"]
    assert "nvidia-uvm" in found[0].cause and "nvidia-modprobe" in found[0].fix

    away.rename(host.root / "dev/nvidia-uvm")
    await shim.until_problem("container_restart_failed", present=False)
    assert running() == {"a", "b"}


async def test_a_restart_that_fails_while_docker_runs(shim, engine):
    await shim.apply(project(service(script="until rm /tmp/end; do sleep 0.1; done", gpus=1, host=ALWAYS)))
    engine.set_hook("nvml error: driver not loaded")
    run = engine.api("POST", f"/containers/{APP}/exec", {"Cmd": ["touch", "/tmp/end"]})
    engine.api("POST", f"/exec/{run['Id']}/start", {"Detach": True})
    [problem] = (await shim.until_problem("container_restart_failed")).info.problems
    assert "driver not loaded" in problem.cause and "Load NVIDIA's driver" in problem.fix
    engine.set_hook()
    await shim.until_problem("container_restart_failed", present=False)
    assert is_running(engine, APP)


async def test_a_hung_docker_is_a_problem_until_it_answers_again(start_shim, host, engine, monkeypatch):
    monkeypatch.setattr("gpufleet_docker.watchdog.INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr("gpufleet_docker.engine.READ_SECONDS", None)
    shim = await start_shim(host, engine.url)
    await shim.run(service(script="true"))
    with engine.hung(), monkeypatch.context() as impatient:
        impatient.setattr("gpufleet_docker.watchdog.PING_SECONDS", 0.1)
        async with refused("FAILED_PRECONDITION", "does not answer"):
            await shim.run(service(gpus=1))
        [problem] = (await shim.until_problem("docker_unreachable")).info.problems
        assert problem.fix.startswith("Restart Docker")
    await shim.until_problem("docker_unreachable", present=False)
    assert (await shim.run(service(script="true", gpus=1))).exit_code == 0


async def test_a_recreate_is_undone_after_the_shim_was_killed(shell, host, engine):
    @contextlib.asynccontextmanager
    async def shim_process():
        process = shell.shim(host.root, "--docker-host", engine.url)
        process.wait_for("host detected")
        async with channels.connect(UnixAddress(shell.folder / "shim-root/shim.sock")) as channel:
            yield Caller(channel)
        process.stop(signal.SIGKILL)

    async with shim_process() as shim:
        await shim.apply(project(service(gpus=1, host=ALWAYS)))
        old, held = engine.inspect(APP)["Id"], await shim.holders()
        never = [pb.Dependency(service="app", condition=pb.CONDITION_COMPLETED)]
        call = shim.start_apply(project(service(gpus=2, host=ALWAYS), service("next", dependencies=never)))
        with contextlib.suppress(grpc.RpcError):
            assert "Waiting" in (await call.read()).progress.note
    assert (len(engine.names()), is_running(engine, old)) == (3, False)
    async with shim_process() as shim:
        await shim.until_holders(held)
    assert (engine.names(), is_running(engine, old)) == ([APP], True)
    assert engine.inspect(old)["HostConfig"]["RestartPolicy"]["Name"] == "always"


async def test_a_container_is_kept_off_a_gpu_that_got_its_render_node(start_shim, tree, engine):
    first, second = "/dev/dri/renderD128", "/dev/dri/renderD129"
    add_amd(tree, model="MI210", count=2, tool=False)
    make_nodes(tree)
    shim, wanted = await start_shim(tree, engine.url), project(service(gpus=1, host=ALWAYS))
    assert (await shim.apply(wanted)).gpus == {APP: {first}}
    await shim.stop()

    for node, before, now in ((2, 128, 129), (3, 129, 128)):
        properties = tree.root / f"{KFD_NODES}/{node}/properties"
        properties.write_text(properties.read_text().replace(f"minor {before}", f"minor {now}"))
    shim = await start_shim(tree, engine.url)
    await shim.until_problem("container_misplaced")
    await eventually(lambda: not is_running(engine, APP))
    assert await shim.holders() == {second: ["demo"]}

    [step] = (await shim.apply(wanted)).steps
    assert (step.action, step.reason) == (pb.ACTION_RECREATE, "its device nodes were renumbered")
    devices = engine.inspect(APP)["HostConfig"]["Devices"]
    assert [each["PathInContainer"] for each in devices] == [second, "/dev/kfd"]
    await shim.until_problem("container_misplaced", present=False)
