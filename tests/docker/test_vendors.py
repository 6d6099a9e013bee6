"""What a container gets from inside, for each vendor."""

import pytest

from gpufleet_sim.amd import add_amd
from gpufleet_sim.gaudi import add_gaudi
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tenstorrent import add_tenstorrent
from tests.support.containers import make_nodes, project, service
from tests.support.services import refused

pytestmark = [pytest.mark.xdist_group("docker"), pytest.mark.shim_only]

LOOK = "find /dev -type c -group 109; ls -d /dev/huge* /usr/lib/wsl; env | grep _VISIBLE_; id -G"
NO_NVIDIA = "NVIDIA_VISIBLE_DEVICES=void"


def amd(tree):
    add_amd(tree, model="MI210", count=2)


def tenstorrent(tree):
    add_tenstorrent(tree, count=2)
    (tree.root / "dev/hugepages-1G").mkdir()


@pytest.mark.parametrize(
    ("add", "expected"),
    [
        (amd, f"/dev/kfd /dev/dri/renderD129 {NO_NVIDIA}"),
        (tenstorrent, f"/dev/tenstorrent/1 /dev/hugepages-1G {NO_NVIDIA}"),
        (
            lambda tree: add_gaudi(tree, count=2),
            "/dev/accel/accel1 /dev/accel/accel_controlD1 /dev/infiniband/uverbs1 "
            f"HABANA_VISIBLE_DEVICES=1 HABANA_VISIBLE_MODULES=0 {NO_NVIDIA}",
        ),
        (lambda tree: add_nvidia(tree, count=2), "/dev/nvidiactl /dev/nvidia1 NVIDIA_VISIBLE_DEVICES={id}"),
    ],
    ids=["amd", "tenstorrent", "gaudi", "nvidia"],
)
async def test_a_container_sees_its_own_nodes_and_is_in_their_group(start_shim, tree, engine, add, expected):
    add(tree)
    make_nodes(tree, group=109)
    shim = await start_shim(tree, engine.url)
    news = await shim.run(service(script=LOOK, gpus=["1"]))
    expected = expected.format(id=(await shim.gpu_ids())[1])
    assert set(news.output().decode().split()) == {*expected.split(), "0", "109"}


async def test_wsl_gives_all_or_nothing(start_shim, tree, engine):
    tree.add_host("desk", wsl=True)
    add_nvidia(tree, model="RTX4090", count=2, wsl=True)
    make_nodes(tree, group=109)
    shim = await start_shim(tree, engine.url)
    news = await shim.run(service(script=LOOK, gpus="all"))
    assert set(news.output().split()) == {b"/dev/dxg", b"NVIDIA_VISIBLE_DEVICES=all", b"0", b"109"}


async def test_a_jetson_takes_nvidias_runtime_and_not_the_hook(start_shim, tree, engine):
    tree.add_host("orin")
    tree.write("etc/nv_tegra_release", "# R36 (release), REVISION: 4.0")
    tree.write("proc/device-tree/model", "NVIDIA Jetson AGX Orin")
    engine.set_hook("invoking the NVIDIA Container Runtime Hook directly is not supported")
    shim = await start_shim(tree, engine.url)
    await shim.apply(project(service(gpus=1)))
    assert (await shim.apply(project(service(gpus="all")))).actions == {"demo-app-1": "recreate"}
    made = engine.inspect("demo-app-1")
    assert (made["HostConfig"]["Runtime"], made["HostConfig"]["DeviceRequests"]) == ("nvidia", None)
    assert "NVIDIA_VISIBLE_DEVICES=all" in made["Config"]["Env"]
    for runtime, words in (("runc", "it asks for 'runc'"), ("nvidia-absent", "nvidia-ctk runtime configure")):
        async with refused("FAILED_PRECONDITION", words):
            await shim.apply(project(service(gpus=1, host={"Runtime": runtime})), validate_only=True)


@pytest.mark.parametrize(
    "refusal",
    [
        "invoking the NVIDIA Container Runtime Hook directly is not supported",
        "error mounting libcuda.so.550.67",
    ],
)
async def test_a_toolkit_that_refuses_stops_no_container(shim, engine, refusal):
    await shim.apply(project(service(gpus=1)))
    before = engine.inspect("demo-app-1")["State"]
    engine.set_hook(refusal)
    async with refused("FAILED_PRECONDITION", refusal):
        await shim.apply(project(service(gpus=2)))
    assert (engine.names(), engine.inspect("demo-app-1")["State"]) == (["demo-app-1"], before)


async def test_a_mig_slice_is_recreated_for_new_limits(start_shim, tree, engine):
    add_nvidia(tree, count=1, mig=True)
    shim = await start_shim(tree, engine.url)
    [step] = (await shim.apply(project(service(gpus=1)))).steps
    assert step.container.accelerator_ids[0].startswith("MIG-")
    [step] = (await shim.apply(project(service(gpus=1, host={"CpuShares": 2})), validate_only=True)).steps
    assert "MIG slice" in step.reason


async def test_what_would_reach_other_gpus_is_refused_by_name(start_shim, tree, engine):
    def device(path):
        return {"Devices": [{"PathOnHost": path, "PathInContainer": "/dev/mine"}]}

    async def plan(host, gpus):
        return (await shim.apply(project(service(gpus=gpus, host=host)), validate_only=True)).actions

    amd(tree)
    make_nodes(tree)
    tree.link("dev/dri/by-path/second", "dev/dri/renderD129")
    shim = await start_shim(tree, engine.url)
    for host, words in [
        ({"Privileged": True}, "`privileged`"),
        (device("/dev/dri"), "the device '/dev/dri'"),
        (device("/dev/dri/by-path/second"), "by-path/second"),
        ({"DeviceCgroupRules": ["c 1:* rw"]}, "rule 'c 1:* rw'"),
        ({"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": ["amd.com/gpu=all"]}]}, "amd.com/gpu=all"),
    ]:
        async with refused("FAILED_PRECONDITION", words):
            await plan(host, ["0"])
        assert await plan(host, "all") == {"demo-app-1": "create"}
    assert await plan(device("/dev/zero") | {"DeviceCgroupRules": ["c 189:* rw"]}, None)
