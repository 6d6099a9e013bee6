"""What needs CUDA gets NVIDIA's GPUs, in a fleet of several vendors."""

import asyncio
import json

import pytest

from gpufleet.errors import ResourceExhaustedError
from gpufleet_drivers.vendors import needs_cuda
from tests.support import images, projects
from tests.support.images import IDLE, NEEDS
from tests.support.needs import corpus_file

pytestmark = pytest.mark.xdist_group("docker")
engines, fleet, pulls = projects.engines, projects.fleet, images.pulls


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=12.8"}, True),
        ({"NVIDIA_REQUIRE_ARCH": "arch>=8.0"}, True),
        ({"CUDA_VERSION": "12.8.1", "NVIDIA_DISABLE_REQUIRE": "1"}, True),
        ({"NVIDIA_REQUIRE_JETPACK": "csv-mounts=all"}, True),
        ({"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}, False),
        ({"CUDA_VERSION": "", "NVIDIA_REQUIRE_CUDA": "", "CUDA_VISIBLE_DEVICES": "0"}, False),
        ({"CUDA_VERSION": "12.4", "ROCM_PATH": "/opt/rocm"}, False),
        ({"PATH": "/usr/local/nvidia/bin:/usr/local/cuda/bin:/bin"}, True),
        ({"PATH": "/opt/rocm/bin:/usr/local/cuda/bin:/bin"}, False),
        ({"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}, False),
    ],
)
def test_what_says_that_it_needs_cuda(variables, expected):
    assert needs_cuda("example/app", variables) == expected


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ("pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime", True),
        ("registry.example:5000/ui:cu124-slim", True),
        ("example/app:no-cuda", False),
        ("example/app:barracuda", False),
        ("example/app:cuda-and-rocm", False),
        ("cuda.example:5000/app", False),
    ],
)
def test_a_tag_says_so_too(image, expected):
    assert needs_cuda(image, {}) == expected


@pytest.fixture
def add(fleet, monkeypatch):
    """Hosts with AMD's GPUs come first: they are smaller, and their names sort first."""
    monkeypatch.setattr("gpufleet_shim.projects.rollout.TRIAL_SECONDS", 0.05)

    async def add(name, nvidia=0, amd=0):
        await fleet.host(name, gpus=nvidia, amd_gpus=amd)
        for image in ("cuda", "example/cuda-app:1"):
            await asyncio.to_thread(fleet.engines[name].import_image, image, *NEEDS)

    return add


def file(**services):
    return "services:\n" + "".join(f"  {name}: {{{keys}, {IDLE}}}\n" for name, keys in services.items())


async def vendors(fleet):
    instances = await fleet.call("list_instances")
    vendor = {gpu.id: gpu.vendor for each in instances for gpu in each.info.accelerators}
    containers = (await fleet.containers()).values()
    return {each.service: [vendor[gpu] for gpu in each.accelerator_ids] for each in containers}


async def test_the_case_is_refused_or_goes_on_to_nvidia(fleet, add, monkeypatch):
    monkeypatch.setattr("gpufleet_inventory.projects.context.MAX_REFUSALS", 0)
    case = (corpus_file("../cases/compose/cuda-image-any-vendor") / "compose.yaml").read_text()
    await add("a", amd=1)
    with pytest.raises(ResourceExhaustedError, match="serve needs CUDA"):
        await fleet.deploy(case)
    assert await fleet.is_empty()
    await add("b", nvidia=1)
    assert projects.actions(await fleet.deploy(case, validate_only=True)) == ["create app-serve-1 on b"]


async def test_each_service_finds_its_vendor_though_the_image_is_pulled_late(fleet, add, pulls):
    await add("a", amd=3)
    await add("b", nvidia=2)
    services = {"pulled": "image: late, x-gpu: '1'", "rocm": "image: busybox, x-gpu: 'amd:1'"}
    await fleet.deploy(file(**services))
    assert pulls == ["late", "late"]
    await fleet.deploy(file(**services, said="image: busybox, x-gpu: '1', environment: [CUDA_VERSION=12.4]"))
    assert await vendors(fleet) == {"pulled": ["nvidia"], "said": ["nvidia"], "rocm": ["amd"]}


async def test_an_image_that_states_no_requirement_still_finds_nvidia(fleet, add):
    for name, vendor in (("a", "amd"), ("b", "nvidia")):
        await add(name, **{vendor: 1})
        await asyncio.to_thread(
            fleet.engines[name].import_image, "torch", "ENV PATH=/usr/local/cuda/bin:/bin"
        )
    await fleet.deploy(file(x="image: torch, gpus: all"))
    assert await vendors(fleet) == {"x": ["nvidia"]}


async def test_run(fleet, add, run, pulls, tmp_path):
    async def start(*arguments, status=0):
        flags = ("run", "-d", "-o", "json", "--network", "host")
        done = await run(*flags, *arguments, "true", status=status, DOCKER_CONFIG=str(tmp_path))
        return done.stderr if status else json.loads(done.stdout)["instance"]

    await add("a", amd=2)
    await add("b", nvidia=1)
    assert await start("--gpu", "1", "-e", "NVIDIA_DISABLE_REQUIRE=1", "fresh") == "b"
    assert "needs CUDA" in await start("--gpu", "amd:1", "cuda", status=1)
    assert await start("--gpu", "amd:1", "-e", "NVIDIA_DISABLE_REQUIRE=1", "cuda") == "a"
    assert await start("--gpu", "1", "--host", "a", "busybox") == "a"
    assert await start("--host", "a", "cuda") == "a"


async def test_a_host_with_both_vendors(fleet, add):
    await add("both", nvidia=1, amd=2)
    await fleet.deploy(file(x="image: busybox, x-gpu: '1'"))
    assert await vendors(fleet) == {"x": ["amd"]}
    for keys in ("x-gpu: '1'", "gpus: [{device_ids: ['0']}]", "gpus: all"):
        await fleet.deploy(file(x=f"image: cuda, {keys}"))
        assert await vendors(fleet) == {"x": ["nvidia"]}
    await fleet.call("allocate", "amd:2")
    assert projects.actions(await fleet.deploy(file(x="image: cuda, gpus: all"))) == ["keep app-x-1 on both"]
    await fleet.call("remove_project", "app")
    assert projects.actions(await fleet.deploy(file(x="image: cuda, gpus: all"))) == [
        "create app-x-1 on both"
    ]


async def test_what_an_earlier_release_started_is_left_until_it_changes(fleet, add, monkeypatch):
    await add("both", nvidia=1, amd=2)
    with monkeypatch.context() as earlier:
        earlier.setattr("gpufleet_shim.projects.requirements.needs_cuda", lambda *_: False)
        await fleet.deploy(file(x="image: cuda, gpus: all"))
    assert projects.actions(await fleet.deploy(file(x="image: cuda, gpus: all"))) == ["keep app-x-1 on both"]
    await fleet.deploy(file(x="image: cuda, gpus: all, environment: [A=b]"))
    assert await vendors(fleet) == {"x": ["nvidia"]}
