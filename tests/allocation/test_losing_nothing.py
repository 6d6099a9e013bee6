"""Allocations and cordons after a restore, a clone or a host's death, and a refusal under `eval`."""

import asyncio
import shutil
import subprocess

import pytest

from gpufleet_inventory.hosts.shim_client import ShimClient
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree
from tests.support.allocations import add_host as add_host
from tests.support.allocations import allocate
from tests.support.processes import GPUFLEET
from tests.support.projects import simulated_root
from tests.support.services import online, unreachable


@pytest.mark.parametrize(
    "arguments", ["allocate --gpu 2", "allocate --gpu H100::2", "allocate --no-such-flag", "--gpu 1 allocate"]
)
async def test_a_script_stops_when_nothing_was_allocated(inventory, add_host, shell, arguments):
    await add_host("a", count=1)
    script = f'eval "$({GPUFLEET} {arguments})"; echo went on'
    environment = shell.environment | {"GPUFLEET_SERVER": str(inventory.address)}
    done = await asyncio.to_thread(
        subprocess.run, ["sh", "-ec", script], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert "Error" in done.stderr


async def test_the_host_of_an_allocation_is_named(add_host, run):
    await add_host("a", count=2)
    told = (await run("allocate", "--gpu", "2")).stderr
    assert "Reserved 2 GPUs on a." in told
    assert "Warning: a is not this machine." in told


async def test_a_repeat_after_a_restore_finds_its_allocation(services, inventory, shell, db, monkeypatch):
    """The hosts have no Docker, and their first reports come after the repeat."""
    for name in "ab":
        tree = simulated_root(services.folder, name, 1)
        shim = await services.shim(tree, refresh=60, docker_host=f"unix://{services.folder}/no-docker.sock")
        await inventory.add(f"unix:{shim.state_dir}/shim.sock", name)
        await inventory.when(name, online)
    where = ("--database", services.database_url or "")
    await asyncio.to_thread(shell.run, "backup", "old.zip", *where)
    made = await allocate(inventory, "1", request_id="once")
    await inventory.stop()
    await asyncio.to_thread(shell.run, "restore", "old.zip", "--force", *where)
    may_report, watch = asyncio.Event(), ShimClient.watch

    async def late_watch(shim):
        await may_report.wait()
        async for facts in watch(shim):
            yield facts

    monkeypatch.setattr(ShimClient, "watch", late_watch)
    inventory = await services.inventory()
    repeat = asyncio.ensure_future(allocate(inventory, "1", request_id="once"))
    assert not (await asyncio.wait([repeat], timeout=0.3))[0]
    may_report.set()
    assert await repeat == made
    assert [len(host.usage.allocations) for host in await inventory.instances()] == [1, 0]


async def test_a_release_reaches_a_clone_too(services, inventory, add_host, run):
    shim, made = await add_host("a", count=1), await allocate(inventory, "1")
    (services.folder / "shim-clone").mkdir(mode=0o700)
    shutil.copy(shim.state_dir / "holds.json", services.folder / "shim-clone")
    shutil.copytree(services.folder / "a", services.folder / "clone", symlinks=True)
    clone = await services.shim(Tree(services.folder / "clone"), refresh=60)
    await inventory.add(f"unix:{clone.state_dir}/shim.sock", "clone")
    await inventory.when("clone", lambda now: now.usage.allocations)
    await run("release", made.id)
    assert [len(host.usage.allocations) for host in await inventory.instances()] == [0, 0]


async def test_a_release_on_a_dead_host_names_the_way_out(inventory, add_host, run):
    shim, made = await add_host("a", count=1), await allocate(inventory, "1")
    await shim.stop()
    await inventory.when("a", unreachable)
    assert "gpufleet host rm --force a" in (await run("release", made.id, status=1)).stderr


async def test_cordons_outlive_a_wiped_state_folder(services, inventory, add_host, run):
    shim = await add_host("a", count=2)
    await run("host", "cordon", "a", "--gpu", "0", "--reason", "fan")
    before = await inventory.get("a")
    await shim.stop()
    shutil.rmtree(shim.state_dir)
    await inventory.when("a", unreachable)
    assert "not online" in (await run("host", "adopt", "a", status=1)).stderr
    await services.shim(Tree(services.folder / "a"), refresh=60)
    after = await inventory.when("a", lambda now: online(now) and now.shim_id != before.shim_id)
    assert "shim_identity_changed" in [problem.code for problem in after.info.problems]
    assert [use.cordon_reason for use in after.usage.accelerators] == ["fan", ""]

    await run("host", "adopt", "a")
    adopted = await inventory.get("a")
    assert "shim_identity_changed" not in [problem.code for problem in adopted.info.problems]
    assert "fan" in (shim.state_dir / "holds.json").read_text()
    assert (await allocate(inventory, "1")).accelerator_ids == [after.info.accelerators[1].id]


async def test_the_cordon_of_an_absent_gpu_outlives_an_adoption(services, inventory, add_host, run):
    shim, tree = await add_host("a", count=2), Tree(services.folder / "a")
    await run("host", "cordon", "a", "--gpu", "1", "--reason", "falls off the bus")
    await shim.stop()
    shutil.rmtree(shim.state_dir)
    (services.folder / "a").rename(services.folder / "whole")
    smaller = Tree(services.folder / "a")
    smaller.add_host("a")
    add_nvidia(smaller, count=1)
    shim = await services.shim(smaller, refresh=60)
    await inventory.when("a", lambda now: online(now) and len(now.info.accelerators) == 1)
    await run("host", "adopt", "a")
    await shim.stop()
    shutil.rmtree(services.folder / "a")
    (services.folder / "whole").rename(services.folder / "a")
    await services.shim(tree, refresh=60)
    back = await inventory.when("a", lambda now: not now.HasField("former_shim"))
    assert [use.cordon_reason for use in back.usage.accelerators] == ["", "falls off the bus"]
    assert "shim_identity_changed" not in [problem.code for problem in back.info.problems]
