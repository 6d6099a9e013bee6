"""`cp` and `forward` with containers on a real engine."""

import asyncio
import os
import subprocess

import pytest

from gpufleet import errors
from gpufleet.common.v1.job_pb2 import JobSpec
from gpufleet.common.v1.user_pb2 import Mount, User
from tests.support import transfers
from tests.support.docker import KIND, UIDS
from tests.support.projects import engines as engines
from tests.support.projects import fleet as fleet
from tests.support.transfers import described, forwarded, make_folder, names, page
from tests.support.users import add_user, admin_of, make_homes
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("transfer")

IDLE = "exec sleep 600"


@pytest.fixture
async def admin(fleet, monkeypatch):
    monkeypatch.setattr("gpufleet_shim.projects.rollout.TRIAL_SECONDS", 0.05)
    await fleet.host("a")
    return admin_of(fleet.inventory)


@pytest.fixture
async def home(admin, tmp_path):
    """alice's, which holds a file that only bob may read and a folder that only he may write."""
    folder = make_homes(tmp_path)
    await admin.update_user_defaults(User(mounts=[Mount(path=f"{folder}/{{user}}")]), "mounts")
    (folder / "alice/bobs").mkdir()
    (folder / "alice/bobs/secret").touch(0o600)
    for path in ("alice/bobs", "alice/bobs/secret"):
        os.chown(folder / path, UIDS["bob"], UIDS["bob"])
    return folder / "alice"


def services(**scripts_and_keys):
    return "services:\n" + "".join(
        f"  {name}: {{image: busybox, stop_signal: SIGKILL, command: [sh, -c, '{script}'], {keys}}}\n"
        for name, (script, keys) in scripts_and_keys.items()
    )


async def docker(fleet, *arguments):
    engine = fleet.engines["a"]
    command = [engine.client, *map(str, arguments)]
    done = await asyncio.to_thread(
        subprocess.run, command, env=engine.environment, capture_output=True, text=True
    )
    return done.stdout + done.stderr


async def sh(fleet, script, container="app-x-1"):
    return await docker(fleet, "exec", "-u", "0", container, "sh", "-c", script)


async def ended_job(fleet, person, script, keys=""):
    [job] = await person.submit_job(JobSpec(container=fleet.project(services(x=(script, keys)))))
    [job] = await person.wait_jobs([job.id])
    assert job.exit_code == 0, job
    return job.id


@pytest.fixture(params=["entered", "through the engine"])
def route(request, monkeypatch):
    """The second is what a shim does that may not enter the container."""

    async def not_entered(*_):
        return None

    if request.param != "entered":
        monkeypatch.setattr("gpufleet_shim.access.copying._entered", not_entered)
    return request.param


async def test_files_go_in_as_the_containers_user_and_come_out_the_same(fleet, admin, route, tmp_path):
    await fleet.deploy(services(x=(IDLE, "user: '1234:99', working_dir: /project, volumes: [/data]")))
    source = make_folder(tmp_path / "results")
    (tmp_path / "note").write_text("new\n")
    await sh(fleet, "echo old >/project/note; ln -s /data /project/link")
    await admin.copy_to(source, "app", "")
    await admin.copy_to(f"{source}/.", "app-x-1", "link")
    await admin.copy_to(tmp_path / "note", "app", "note")
    said = await sh(
        fleet,
        "ls -A /project; cat /project/note; stat -c %u:%g /project/note /project/results /data/sub/latest",
    )
    assert said.split() == ["link", "note", "results", "new", *["1234:99"] * 3]
    await admin.copy_from("app", "results", tmp_path / "back")
    await admin.copy_from("app", "link/sub/weights", tmp_path)
    assert described(tmp_path / "back") == described(source)
    assert (tmp_path / "weights").read_bytes() == (source / "same").read_bytes()
    await admin.copy_from("app", "/project/link", tmp_path / "followed", follow_link=True)
    assert names(tmp_path / "followed") == names(source)
    # Podman always follows it.
    if KIND != "podman" or route == "entered":
        with pytest.raises(errors.FailedPreconditionError, match="--follow-link copies what it leads to"):
            await admin.copy_from("app", "link", tmp_path)
    for call, words in (
        (lambda: admin.copy_from("app", "nothing", tmp_path), "nothing': No such file"),
        (lambda: admin.copy_from("app", "note/", tmp_path), "Not a directory"),
        (lambda: admin.copy_to(source, "app", "note"), "is not a folder"),
        (lambda: admin.copy_to(source, "app", "/no/such"), "No such file"),
        (lambda: admin.copy_to(tmp_path / "note", "app", "/etc/hosts"), "is a mount point"),
    ):
        with pytest.raises(errors.GpufleetError, match=words):
            await call()
    assert ".gpufleet" not in await sh(fleet, "ls -A /project /etc /data")


async def test_a_user_by_name_is_looked_up_in_the_container(fleet, admin, route, tmp_path):
    (accounts := tmp_path / "etc").mkdir()
    (accounts / "passwd").write_text("root:x:0:0::/:/bin/sh\napp:x:77:88::/:/bin/sh\n")
    base = await docker(fleet, "create", "busybox")
    await docker(fleet, "cp", accounts, f"{base.strip()}:/")
    await docker(fleet, "commit", "--change", "USER app", base.strip(), "named")
    await fleet.deploy(services(x=(IDLE, "")).replace("busybox", "named"))
    (tmp_path / "file").touch()
    await admin.copy_to(tmp_path / "file", "app", "/")
    assert await sh(fleet, "stat -c %u:%g /file") == "77:88\n"


async def test_a_failed_copy_leaves_the_old_file_whole(fleet, admin, route, tmp_path):
    options = "{type: tmpfs, device: tmpfs, o: size=4m}"
    small = f"volumes: {{small: {{driver_opts: {options}}}}}"
    await fleet.deploy(services(x=(IDLE, "volumes: ['small:/small']")) + small)
    await sh(fleet, "echo old | tee /small/old /tmp/old")
    (source := tmp_path / "new").mkdir()
    (source / "old").write_bytes(bytes(40 * 2**20))
    with pytest.raises(errors.FailedPreconditionError, match=r"[Nn]o space left on device"):
        await admin.copy_to(source / "old", "app", "/small")
    await transfers.cut_upload(fleet.client(), source / "old", "app", "/tmp", lambda: True)
    (source / "out").symlink_to("/etc")
    with pytest.raises(errors.FailedPreconditionError, match="leads out"):
        await admin.copy_to(f"{source}/.", "app", "/tmp")

    async def is_as_it_was():
        return await sh(fleet, "ls -A /small; ls -A /tmp; head -qc 9 /small/old /tmp/old") == "old\n" * 4

    await eventually(is_as_it_was)


async def test_a_stopped_container_and_an_ended_job_are_copied_from(fleet, admin, tmp_path):
    job = await ended_job(fleet, admin, "mkdir out; echo 0.93 >out/score", "working_dir: /project")
    await admin.copy_from(job, "out", tmp_path)
    assert (tmp_path / "out/score").read_text() == "0.93\n"
    await fleet.deploy(services(x=(IDLE, "")))
    await docker(fleet, "stop", "app-x-1")
    await admin.copy_to(tmp_path / "out", "app", "/")
    await admin.copy_from("app", "/", tmp_path / "all", skip_unsafe=True)
    assert described(tmp_path / "all/out") == described(tmp_path / "out")


async def test_a_confined_container_gives_only_what_its_account_has(fleet, home, tmp_path):
    alice, bob = await add_user(fleet.inventory, "alice"), await add_user(fleet.inventory, "bob")
    await alice.deploy_project(fleet.project(services(x=(IDLE, f"volumes: ['{home}:/h']"))))
    (tmp_path / "mine").write_text("mine")
    await alice.copy_to(tmp_path / "mine", "app", "/h")
    assert (home / "mine").stat().st_uid == UIDS["alice"]
    (home / "host").symlink_to(home.parent / "private/file")
    for call, words in (
        (lambda: alice.copy_from("app", "/h/bobs", tmp_path), "'/h/bobs/secret': Permission denied"),
        (lambda: alice.copy_to(tmp_path / "mine", "app", "/h/bobs"), "Permission denied"),
        (lambda: alice.copy_from("app", "/h/host", tmp_path, follow_link=True), "No such file"),
        (lambda: bob.copy_from("app", "/h/mine", tmp_path), "alice"),
    ):
        with pytest.raises(errors.GpufleetError, match=words):
            await call()
    await docker(fleet, "stop", "app-x-1")
    await alice.copy_from("app", "/h/mine", tmp_path / "back")
    assert (tmp_path / "back").read_text() == "mine"
    for call, words in (
        (lambda: alice.copy_from("app", "/h/bobs", tmp_path), "Permission denied"),
        (lambda: alice.copy_from("app", "/tmp", tmp_path), "Start it first"),
        (lambda: alice.copy_to(tmp_path / "mine", "app", "/h/bobs"), "Start it first"),
    ):
        with pytest.raises(errors.GpufleetError, match=words):
            await call()
    assert (names(home / "bobs"), (tmp_path / "bobs").exists()) == (["secret"], False)


async def test_after_its_end_a_confined_job_still_gives_only_what_its_account_has(fleet, home, tmp_path):
    alice, mounts = await add_user(fleet.inventory, "alice"), f"'{home}:/mnt/h'"
    script = "echo layer >/tmp/x; echo bound >/mnt/h/y; ln -s /mnt/h /tmp/link"
    job = await ended_job(fleet, alice, script, f"volumes: [{mounts}]")
    if KIND == "podman":
        await alice.copy_from(job, "/tmp/link/y", tmp_path)
        with pytest.raises(errors.FailedPreconditionError, match="Podman follows links as root"):
            await alice.copy_from(job, "/tmp/link", tmp_path)
        return
    await asyncio.gather(*(alice.copy_from(job, path, tmp_path) for path in ("/tmp/x", "/tmp/link/y") * 2))
    assert [(tmp_path / name).read_text() for name in "xy"] == ["layer\n", "bound\n"]
    nested = await ended_job(fleet, alice, "true", f"volumes: [{mounts}, /mnt]")
    for target, path, words in (
        (job, "/mnt/h/bobs", "Permission denied"),
        (job, "/tmp/link/bobs/secret", "Permission denied"),
        (job, "/mnt", "holds the mount '/mnt/h', which Docker would read as root"),
        (nested, "/tmp", "lies in another mount or behind a link"),
    ):
        with pytest.raises(errors.FailedPreconditionError, match=words):
            await alice.copy_from(target, path, tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


def serving(*addresses):
    servers = "".join(f"httpd -h /tmp -p {address}; " for address in addresses)
    return f"hostname >/tmp/name; {servers}{IDLE}"


async def listening(fleet, container, port):
    async def check():
        return f":{port} " in await sh(fleet, "netstat -ltn", container)

    await eventually(check)


async def test_forward_reaches_a_containers_loopback_and_ends_with_it(fleet, admin):
    await fleet.deploy(services(x=(serving("127.0.0.1:8888", "6006"), "hostname: x"), y=(IDLE, "")))
    await listening(fleet, "app-x-1", 6006)
    process, local = await transfers.started_forward(fleet.shell, "app-x-1", "0:8888")
    assert await asyncio.gather(*(page(local, "/name") for _ in range(8))) == ["x\n"] * 8
    async with forwarded(fleet.client(), "app-x-1", 6006) as (other, _):
        assert await page(other, "/name") == "x\n"
    said = await transfers.refusal(fleet.client(), "app-y-1", 8888)
    assert said == "On a: Port 8888 of app-y-1 is closed: nothing listens on it."
    bob = await add_user(fleet.inventory, "bob")
    assert "app-x-1" in await transfers.refusal(fleet.client(bob.token), "app-x-1", 8888)
    await docker(fleet, "stop", "app-x-1")
    assert await asyncio.to_thread(process.popen.wait, 60) == 0
    assert process.stderr == "app-x-1 has stopped, with status 137.\n"


async def test_on_the_hosts_network_only_a_containers_own_ports_are_reached(fleet, admin):
    # The engine's own network namespace is the host's here, and Podman leaves its loopback down.
    await docker(fleet, "run", "--network=host", "--cap-add=NET_ADMIN", "busybox", "ifconfig", "lo", "up")
    await fleet.deploy(
        services(
            x=(serving("127.0.0.1:8001"), "network_mode: host"),
            y=(serving("8002"), "network_mode: host"),
            z=(IDLE, "network_mode: 'service:x'"),
        )
    )
    for port in (8001, 8002):
        await listening(fleet, "app-x-1", port)
    async with forwarded(fleet.client(), "app-x-1", 8001) as (local, _):
        assert await page(local, "/name") == await sh(fleet, "hostname")
    for container in ("app-x-1", "app-z-1"):
        assert "Another program of the host" in await transfers.refusal(fleet.client(), container, 8002)
