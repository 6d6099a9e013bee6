"""Images with requirements, on real engines."""

import asyncio
import json

import pytest

from gpufleet.errors import GpufleetError, PermissionDeniedError
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree
from tests.support import projects
from tests.support.images import IDLE, NEEDS
from tests.support.images import pulls as pulls

pytestmark = pytest.mark.xdist_group("docker")
engines, fleet = projects.engines, projects.fleet


@pytest.fixture
async def hosts(fleet, monkeypatch):
    """The older driver's host comes first by name."""
    monkeypatch.setattr("gpufleet_shim.projects.rollout.TRIAL_SECONDS", 0.05)

    async def add(name, driver):
        engine = await asyncio.to_thread(fleet.engines.__getitem__, name)
        if not engine.api("GET", "/images/json", filters=json.dumps({"reference": ["cuda"]})):
            await asyncio.to_thread(engine.import_image, "cuda", *NEEDS)
        tree = Tree(fleet.services.folder / name)
        tree.add_host(name)
        add_nvidia(tree, count=1, driver=driver)
        fleet.shims[name] = await fleet.services.shim(tree, refresh=60, docker_host=engine.url)
        await fleet.inventory.add(f"unix:{fleet.shims[name].state_dir}/shim.sock", name)
        await fleet.inventory.when(name, lambda each: each.status == INSTANCE_STATUS_ONLINE)

    await asyncio.gather(add("a535", "535.183.01"), add("b570", "570.172.08"))
    return fleet


async def test_an_image_lands_where_the_driver_suits_it_or_is_refused(hosts, run, tmp_path):
    async def start(*flags, status=0):
        arguments = ("run", "-d", "--gpu", "1", "-o", "json", *flags, "cuda", "true")
        return await run(*arguments, status=status, DOCKER_CONFIG=str(tmp_path))

    await hosts.deploy(f"services: {{train: {{image: cuda, gpus: all, {IDLE}}}}}")
    assert await hosts.places() == {"app-train-1": "b570"}
    refusal = (await start(status=1)).stderr
    assert "a535" in refusal and "requires cuda>=12.8, and driver 535.183.01 supports CUDA 12.2" in refusal
    assert "needs driver 570.26" in refusal
    assert hosts.engines["a535"].names() == []
    await hosts.call("remove_project", "app")
    assert json.loads((await start()).stdout)["instance"] == "b570"
    assert json.loads((await start("-e", "NVIDIA_DISABLE_REQUIRE=1")).stdout)["instance"] == "a535"


async def test_a_pulled_image_is_refused_before_any_host_changes(hosts, pulls):
    def file(image, first="a535", second="b570"):
        one = "{{image: {}, gpus: all, x-machines: [{}], " + IDLE + "}}"
        return f"services: {{one: {one.format(image, first)}, two: {one.format(image, second)}}}"

    await hosts.deploy(file("busybox"))
    before = await hosts.containers()
    with pytest.raises(GpufleetError, match=r"cuda>=12\.8"):
        await hosts.deploy(file("fresh"))
    assert pulls == ["fresh", "fresh"]
    # Now it is the second host that refuses.
    later = file("later").replace("image: later", "image: busybox, environment: [A=b]", 1)
    with pytest.raises(GpufleetError, match=r"On b570: .*cuda>=13\.0"):
        await hosts.deploy(
            later.replace("image: later", "image: later, environment: [NVIDIA_REQUIRE_X=cuda>=13.0]")
        )
    assert await hosts.containers() == before


async def test_asking_about_an_image(hosts, run, pulls, tmp_path):
    printed = (await run("drivers", "--image", "cuda", "-o", "json")).stdout
    answer = json.loads(printed)
    assert answer["requirements"] == ["cuda>=12.8"] and "hunter2" not in printed
    assert [(each["fit"], each["hosts"], each.get("least_driver")) for each in answer["groups"]] == [
        ("FIT_RUNS", ["b570"], None),
        ("FIT_CANNOT", ["a535"], "570.26"),
    ]
    assert (
        "No host has the image absent. With --pull"
        in (await run("drivers", "--image", "absent", status=1)).stderr
    )
    pulled = await run("drivers", "--image", "absent", "--pull", DOCKER_CONFIG=str(tmp_path))
    assert "requires cuda>=12.8." in pulled.stdout and pulls == ["absent"]
    _, secret = await hosts.call("create_token", "reader")
    with pytest.raises(PermissionDeniedError):
        await hosts.call("check_image", "cuda", token=secret)
