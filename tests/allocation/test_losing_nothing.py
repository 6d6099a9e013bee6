"""Allocations and cordons after a restore, a clone or a host's death, and a refusal under `eval`."""

import asyncio
import shutil
import subprocess

import pytest

from gpufleet_sim.tree import Tree
from tests.support.allocations import add_host as add_host
from tests.support.allocations import allocate
from tests.support.processes import GPUFLEET
from tests.support.services import online, unreachable


@pytest.mark.parametrize("arguments", ["--gpu 2", "--gpu H100::2", "--no-such-flag"])
async def test_a_script_stops_when_nothing_was_allocated(inventory, add_host, shell, arguments):
    await add_host("a", count=1)
    script = f'eval "$({GPUFLEET} allocate {arguments})"; echo went on'
    environment = shell.environment | {"GPUFLEET_SERVER": str(inventory.address)}
    done = await asyncio.to_thread(
        subprocess.run, ["sh", "-ec", script], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert "Error" in done.stderr


async def test_the_host_of_an_allocation_is_named(add_host, run):
    await add_host("a", count=2)
    assert "Reserved 2 GPUs on a." in (await run("allocate", "--gpu", "2")).stderr


async def test_a_repeat_after_a_restore_finds_its_allocation(services, inventory, add_host, shell, db):
    for name in "ab":
        await add_host(name, count=1)
    where = ("--database", services.database_url or "")
    await asyncio.to_thread(shell.run, "backup", "old.zip", *where)
    made = await allocate(inventory, "1", request_id="once")
    await inventory.stop()
    await asyncio.to_thread(shell.run, "restore", "old.zip", "--force", *where)
    inventory = await services.inventory()
    assert await allocate(inventory, "1", request_id="once") == made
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
