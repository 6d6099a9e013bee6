"""`cp` and `forward` with jobs that are plain processes."""

import asyncio
import contextlib
import ipaddress
import json
import os
import pty
import pwd
import signal
import socket
import subprocess

import psutil
import pytest

from gpufleet import errors
from gpufleet.client import Client
from gpufleet_shim.access import listeners
from tests.support import transfers
from tests.support.jobs import until
from tests.support.ports import free_port
from tests.support.transfers import described, exchange, forwarded, make_folder, names, page
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
async def host(queue, shell):
    shell.environment["GPUFLEET_SERVER"] = str(queue.inventory.address)
    await queue.host("a", 2)


async def running(queue, script=None, **options):
    return (await queue.when(await queue.submit(script or until("end"), **options), "running")).id


async def serving(queue, host="127.0.0.1"):
    job = await running(queue, transfers.server(port := free_port(), host))
    await queue.printed(job, "listening")
    return job, port


async def test_a_folder_goes_in_and_comes_out_again_after_the_jobs_end(queue, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, job = make_folder(tmp_path / "a:b"), await running(queue)
    await run("cp", "./a:b", f"{job}:data")
    assert described(queue.folder / "data") == described(source)
    queue.release("end")
    await queue.ended(job)
    await run("cp", f"{job}:data/.", "back")
    await run("cp", "-L", f"{job}:{queue.folder}/data/sub/latest", ".")
    assert (described(tmp_path / "back"), (tmp_path / "latest").is_symlink()) == (described(source), False)
    for arguments, status, words in (
        (("latest", f"{job}:"), 1, f"{job} is not running, so nothing can be copied into it"),
        ((f"{job}:nothing", "."), 1, "On a: Cannot read 'nothing': No such file or directory."),
        (("--node", 1, f"{job}:data", "."), 2, "has no node 1"),
        (("nothing", f"{job}:"), 1, "Cannot read 'nothing'"),
        (("a:b", f"{job}:"), 2, "like ./a:b"),
        (("a", "b"), 2, "must be TARGET:PATH"),
        ((f"{job}:data", "-"), 2, "`gpufleet exec` with `tar`"),
    ):
        assert words in (await run("cp", *arguments, status=status)).stderr


async def test_a_link_that_leads_out_is_refused_or_left_out_in_both_directions(queue, run, tmp_path):
    job = await running(queue)
    for folder in (tmp_path / "venv", queue.folder / "venv"):
        folder.mkdir()
        (folder / "file").touch()
        (folder / "python").symlink_to("/usr/bin/python3")
    for source, destination, copy in (
        (tmp_path / "venv", f"{job}:new", queue.folder / "new"),
        (f"{job}:venv", tmp_path / "new", tmp_path / "new"),
    ):
        said = (await run("cp", source, destination, status=1)).stderr
        assert "'venv/python' is a link to '/usr/bin/python3', which leads out" in said
        assert not [name for name in names(copy.parent) if name.startswith(("new", ".gpufleet"))]
        assert "It was left out." in (await run("cp", "--skip-unsafe", source, destination)).stderr
        assert names(copy) == ["file"]


async def test_a_users_files_are_read_and_written_as_their_account_and_by_nobody_else(queue, tmp_path):
    alice, bob = await queue.user("alice"), await queue.user("bob")
    job = await running(queue, by=alice)
    (tmp_path / "mine").write_text("mine")
    (queue.folder / "roots").mkdir(0o755)
    (queue.folder / "roots/secret").touch(0o600)
    await alice.copy_to(tmp_path / "mine", job, "")
    assert (queue.folder / "mine").stat().st_uid == pwd.getpwnam("nobody").pw_uid
    for person in (alice, queue.admin):
        with pytest.raises(errors.FailedPreconditionError, match="'roots/secret': Permission denied"):
            await person.copy_from(job, "roots", tmp_path)
        with pytest.raises(errors.FailedPreconditionError, match="'roots/mine': Permission denied"):
            await person.copy_to(tmp_path / "mine", job, "roots")
    with pytest.raises(errors.PermissionDeniedError, match="alice"):
        await bob.copy_from(job, "mine", tmp_path / "stolen")
    with pytest.raises(errors.PermissionDeniedError, match="alice"):
        await bob.copy_to(tmp_path / "mine", job, "planted")
    assert "alice" in await transfers.refusal(
        Client(str(queue.inventory.address), token=bob.token), job, 8888
    )
    assert (names(queue.folder), (tmp_path / "roots").exists()) == (["mine", "roots", "roots/secret"], False)


async def test_a_user_fetches_the_result_of_an_uploaded_job_that_has_ended(queue, run, tmp_path):
    as_alice = {"GPUFLEET_TOKEN": (await queue.user("alice")).token}
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.sh").write_text("mkdir out; id -un >out/by")
    await run("submit", "--upload", tmp_path / "code", "--", "sh", "train.sh", **as_alice)
    await queue.ended("job@1")
    await run("cp", "job@1:out", tmp_path, **as_alice)
    assert (tmp_path / "out/by").read_text() == "nobody\n"


async def test_a_cut_connection_leaves_the_old_file_whole_on_either_side(queue, tmp_path):
    job, here = await running(queue), tmp_path / "here"
    here.mkdir()
    for folder in (here, queue.folder):
        (folder / "old").write_text("old")
        with (folder / "big").open("wb") as file:
            file.truncate(2**30)
    await transfers.cut_upload(queue.client(), here / "big", job, "old", lambda: len(names(queue.folder)) > 3)
    await eventually(lambda: names(queue.folder) == ["big", "old"])
    loop = asyncio.get_running_loop()

    def stop_the_shim(moved):
        if moved > 2**21 and queue.shims:
            asyncio.run_coroutine_threadsafe(queue.shims.pop("a").stop(), loop).result()

    with pytest.raises(errors.UnavailableError, match="On a: "):
        await queue.admin.copy_from(job, "big", here / "old", on_progress=stop_the_shim)
    assert (names(here), (here / "old").read_text(), queue.lines("old")) == (["big", "old"], "old", ["old"])
    await queue.start("a")


async def test_many_copies_at_once(queue, tmp_path, monkeypatch):
    monkeypatch.setattr("gpufleet_shim.access.copy_service.MAX_COPIES", 5)
    job, source = await running(queue), make_folder(tmp_path / "source")

    async def there_and_back(name):
        await queue.admin.copy_to(source, job, name)
        await queue.admin.copy_from(job, name, tmp_path)
        return described(tmp_path / name)

    assert await asyncio.gather(*map(there_and_back, "12345678")) == [described(source)] * 8


async def test_a_terminal_is_told_how_much_was_copied(queue, shell, tmp_path):
    job, (ours, theirs) = await running(queue), pty.openpty()
    (tmp_path / "file").write_bytes(bytes(3 * 2**20))
    command = [shell.program, "cp", tmp_path / "file", f"{job}:"]
    await asyncio.to_thread(subprocess.run, command, env=shell.environment, stderr=theirs, check=True)
    assert b"Copied 3 MiB in " in os.read(ours, 2**16)
    os.close(ours), os.close(theirs)


async def test_forward_waits_for_a_late_server_and_ends_with_the_job(queue, shell):
    port = free_port()
    job = await running(queue, f"{until('begin')}; {transfers.server(port)}; exit 3")
    process, local = await transfers.started_forward(shell, job, f"0:{port}")
    assert process.stdout == f"Forwarding http://localhost:{local} to port {port} of {job} on a.\n"
    await asyncio.to_thread(process.wait_for, f"Port {port} of {job} is closed: nothing listens on it.")
    with pytest.raises(ConnectionError):
        await page(local)
    queue.release("begin")
    await queue.printed(job, "listening")
    assert await page(local, "/lab") == "page /lab"
    listening = [one for one in psutil.Process(process.popen.pid).net_connections() if one.status == "LISTEN"]
    assert {one.laddr.ip for one in listening} - {"::1"} == {"127.0.0.1"}
    queue.release("end")
    assert await asyncio.to_thread(process.popen.wait, 60) == 0
    assert process.stderr.endswith(f"{job} has ended, with status 3.\n")


async def test_forward_prints_json_and_ends_on_ctrl_c(queue, shell):
    (job, port), local = await serving(queue), free_port()
    process = shell.start("forward", job, f"{local}:{port}", "-o", "json")
    await asyncio.to_thread(process.wait_for, "\n")
    ports = [{"local_port": local, "port": port}]
    assert json.loads(process.stdout) == {"target": job, "instance": "a", "ports": ports}
    reader, writer = await asyncio.open_connection("127.0.0.1", local)
    with contextlib.closing(writer):
        writer.write(b"hello")
        assert await reader.readexactly(5) == b"hello"
        assert (await asyncio.to_thread(process.stop, signal.SIGINT), process.stderr) == (130, "")
        with pytest.raises(ConnectionResetError):
            await reader.read()
    await eventually((queue.folder / "reset").exists)


async def test_forward_refuses_what_it_cannot_do(queue, run):
    job, port = await serving(queue)
    ended = (await queue.run("true")).id
    for arguments, status, words in (
        ((job, port), 1, f"Cannot listen on the local port {port}: it is taken."),
        ((job, "0"), 2, "is not a port"),
        ((job, "0.0.0.0:80:80"), 2, "is not a port"),
        ((job, "65536:80"), 2, "is not a port"),
        ((job, *["0:80"] * 65), 2, "at most 64 ports"),
        (("nothing", "0:80"), 1, "no container or job named 'nothing'"),
        ((ended, "0:80"), 1, f"{ended} is not running."),
    ):
        assert words in (await run("forward", *arguments, status=status)).stderr


@pytest.mark.parametrize("address", ["127.0.0.2", "::1"])
async def test_bytes_and_half_closes_pass_both_ways(queue, address):
    if ":" in address and not transfers.has_ipv6():
        pytest.skip("This machine has no IPv6.")
    (job, port), data = await serving(queue, address), os.urandom(8 * 2**20)
    async with forwarded(queue.client(), job, port) as (local, warnings):
        assert await exchange(local, data, "::1" if ":" in address else "127.0.0.1") == data + b" bye"
    assert (warnings, (queue.folder / "reset").exists()) == ([], False)


async def test_more_connections_at_once_than_are_carried_at_once_all_get_their_own_answer(queue, monkeypatch):
    monkeypatch.setattr("gpufleet._forwarding.MAX_CONNECTIONS", 40)
    monkeypatch.setattr("gpufleet_rpc.limits.MAX_STREAMS", 80)
    job, port = await serving(queue)
    async with forwarded(queue.client(), job, port) as (local, warnings):
        pages = await asyncio.gather(*(page(local, f"/{number}") for number in range(100)))
    assert (pages, warnings) == ([f"page /{number}" for number in range(100)], [])


async def test_a_connection_that_reads_nothing_holds_up_only_itself(queue):
    job, port = await serving(queue)
    async with forwarded(queue.client(), job, port) as (local, _):
        with (
            socket.create_connection(("127.0.0.1", local), timeout=1) as stalled,
            pytest.raises(TimeoutError),
        ):
            try:
                for _ in range(1024):
                    await asyncio.to_thread(stalled.sendall, bytes(2**20))
            finally:
                assert await page(local) == "page /"


async def test_no_other_program_of_the_host_is_reached(queue):
    job, (_, others_port) = await running(queue), await serving(queue)
    with socket.create_server(("127.0.0.1", 0)) as service:
        for port in (service.getsockname()[1], others_port):
            said = await transfers.refusal(queue.client(), job, port)
            assert f"Port {port} of {job} is closed. Another program of the host listens" in said
        service.setblocking(False)
        with pytest.raises(BlockingIOError):
            service.accept()


@pytest.mark.parametrize(
    ("own", "other", "reached"),
    [
        ("0.0.0.0", "127.0.0.1", []),
        ("127.0.0.1", "127.0.0.1", []),
        ("127.0.0.2", "127.0.0.1", ["127.0.0.2"]),
        ("::", "0.0.0.0", ["::1"]),
        ("::", "127.0.0.2", ["127.0.0.1", "::1"]),
        ("0.0.0.0", "::", ["127.0.0.1"]),
    ],
)
def test_a_port_that_is_shared_is_reached_only_where_the_other_cannot_answer(own, other, reached):
    both = [listeners.Listener(ipaddress.ip_address(one), inode) for inode, one in enumerate((own, other))]
    assert list(map(str, listeners.addresses_of(both[:1], both[1:]))) == reached
