"""Streams through a jump host, and through a replica that did not start the work."""

import asyncio

import pytest

from gpufleet.common.v1.terminal_pb2 import Command, ProgramInput, ProgramOutput
from gpufleet.inventory.v1.ssh_pb2 import SshHost
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_ssh import tunnel
from tests.support import transfers
from tests.support.joining import Host
from tests.support.ports import free_port
from tests.support.replicas import evenly_shared, shows
from tests.support.services import online
from tests.support.sshd import servers
from tests.support.transfers import described, make_folder, page
from tests.support.users import admin_of


async def serving(queue):
    job = await queue.submit(transfers.server(port := free_port()))
    await queue.when(job, "running")
    await queue.printed(job, "listening")
    return job, port


async def assert_copied_both_ways(person, job, folder):
    source = make_folder(folder / "source")
    await person.copy_to(source, job, "copy")
    await person.copy_from(job, "copy", folder)
    assert described(folder / "copy") == described(source)


async def assert_piped_through(person, job):
    sent = [ProgramInput(data=b"there and back"), ProgramInput(end=True)]
    outputs = await person.exec_command(job, Command(arguments=["cat"], stdin_open=True), input=sent)
    assert b"".join(output.stdout for output in outputs) == b"there and back"
    assert outputs[-1] == ProgramOutput(exit_code=0)


async def test_pages_and_files_pass_a_jump_host(queue, services, inventory, shell, tmp_path):
    shell.environment["GPUFLEET_SERVER"] = str(inventory.address)
    key, host = tunnel.ensure_key(inventory.state_dir / "keys/tunnel.key"), Host(services, "far")
    add_nvidia(host.tree, count=1)
    with servers(tmp_path) as sshd:
        jump, far = sshd(key), sshd(key)
        await host.join(inventory, ssh=SshHost(destination="far", hops=[jump.hop, far.hop]))
        await services.shim(host.tree, host.address, refresh=60, tls=True, processes=True)
        await inventory.when("far", online)
        job, port = await serving(queue)
        process, local = await transfers.started_forward(shell, job, f"0:{port}")
        logins = jump.log.count("Accepted publickey")
        pages = await asyncio.gather(*(page(local, f"/{number}") for number in range(40)))
        assert pages == [f"page /{number}" for number in range(40)]
        assert logins and jump.log.count("Accepted publickey") - logins < 5
        await assert_copied_both_ways(queue.admin, job, tmp_path)
        await assert_piped_through(queue.admin, job)

        jump.drop_connections()
        assert await asyncio.to_thread(process.popen.wait, 60) == 1
        assert "Error: On far: Cannot reach the shim" in process.stderr
        queue.release("end")
        await queue.ended(job)


class TestReplicas:
    @pytest.fixture
    def database_url(self, postgres, monkeypatch):
        monkeypatch.setattr("gpufleet_inventory.store.replica.HEARTBEAT_SECONDS", 0.1)
        return postgres.new_database()

    async def test_either_replica_carries_the_streams(self, queue, services, inventory, db, tmp_path):
        second = await services.inventory()
        await evenly_shared(db, 2)
        await queue.host("a")
        await shows(second, ["a"])
        job, port = await serving(queue)
        for replica in (inventory, second):
            queue.use(replica)
            async with transfers.forwarded(queue.client(), job, port) as (local, _):
                assert await page(local) == "page /"
        await assert_copied_both_ways(admin_of(second), job, tmp_path)
        await assert_piped_through(admin_of(second), job)
