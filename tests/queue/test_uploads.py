"""Jobs that bring their files, as plain processes, and what the inventory keeps of those."""

import asyncio
import contextlib
import filecmp
import json
import os
import shutil
import subprocess
import sys
import time

import httpx
import pytest

from gpufleet import errors
from gpufleet.common.v1.job_pb2 import JobSpec, JobUpload
from gpufleet.common.v1.upload_pb2 import Upload
from gpufleet_files import manifest
from gpufleet_inventory.jobs import attempts, logs
from gpufleet_inventory.jobs import queue as queue_module
from gpufleet_inventory.scheduling.clusters import why_no_pod
from gpufleet_inventory.store import backups, upload_rows
from gpufleet_inventory.uploads import keeping
from gpufleet_shim.jobs import results
from gpufleet_shim.uploads.disk import UserUploads
from tests.support.jobs import state, until
from tests.support.joining import Host
from tests.support.plain_processes import fill, small_disk, with_mounts
from tests.support.ports import free_port
from tests.support.services import online
from tests.support.waiting import eventually

SECRET = b"a secret that only the job may read"


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    (folder / "sub").mkdir(parents=True)
    (folder / "sub/data").write_text("as it was\n")
    (folder / "secret").write_bytes(SECRET)
    return folder


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(queue_module, "SWEEP_SECONDS", 0.1)
    monkeypatch.setattr(results, "PAUSE_SECONDS", 0.01)


async def submit(queue, script, *uploads, by=None, directory="", **fields):
    """Each upload is one that was sent, or that and its path."""
    pairs = (one if isinstance(one, tuple) else (one, "") for one in uploads)
    spec = queue.spec(script, "", uploads=[JobUpload(upload=one, path=path) for one, path in pairs], **fields)
    spec.process.directory = directory
    job, *_ = await (by or queue.admin).submit_job(spec)
    return job.array_id or job.id


async def rows(db, table):
    return (await asyncio.to_thread(db.execute, f"SELECT count(*) FROM {table}"))[0][0]


async def test_an_array_runs_on_a_joined_host_after_its_folder_and_the_inventory_have_gone(
    queue, services, shell, source
):
    host = Host(services, "far")
    await host.join(queue.inventory)
    shim = await services.shim(host.tree, host.address, refresh=60, tls=True, processes=True)
    await queue.inventory.when("far", online)
    await shim.stop()
    (source / ".gitignore").write_text("*.ckpt\n")
    (source / "model.ckpt").touch()
    (source / "large").write_bytes(large := os.urandom(5 * 2**20))
    script = "#!/bin/sh\necho $GPUFLEET_ARRAY_INDEX >>sub/data; cat sub/data; ls -A | xargs; pwd; echo $PWD"
    (source / "train.sh").write_text(script)
    (source / "train.sh").chmod(0o755)
    shell.environment["GPUFLEET_SERVER"] = str(queue.inventory.address)
    command = ("submit", "--upload", "source", "--array", "1-4", "-o", "json", "./train.sh")
    done = await asyncio.to_thread(shell.run, *command)
    assert len(json.loads(done.stdout)["jobs"]) == 4
    assert "Sending source: " in done.stderr and "Warning" not in done.stderr
    assert done.stderr.count("Sent source (5 MiB)") == 1

    copy = (source / "large").rename(source.with_name("large"))
    shutil.rmtree(source)
    await queue.inventory.stop()
    stored = b"".join(path.read_bytes() for path in queue.inventory.state_dir.glob("inventory.db*"))
    assert SECRET not in stored and b".gitignore" not in stored and large[:64] not in stored
    await services.shim(host.tree, host.address, refresh=60, tls=True, processes=True)
    queue.use(await services.inventory())
    assert list(map(state, await queue.admin.wait_jobs(["job@1"]))) == ["succeeded"] * 4
    folders = set()
    for index in range(1, 5):
        *printed, folder, variable = (await queue.log(f"job@1.{index}")).splitlines()
        assert printed == ["as it was", str(index), ".gitignore large secret sub train.sh"]
        assert (variable, filecmp.cmp(f"{folder}/large", copy, shallow=False)) == (folder, True)
        folders.add(folder)
    assert len(folders) == 4
    shell.environment["GPUFLEET_SERVER"] = str(queue.inventory.address)
    await asyncio.to_thread(shell.run, "cp", "job@1.3:sub/data", "result")
    assert (shell.folder / "result").read_text() == "as it was\n3\n"


async def test_each_node_and_each_attempt_starts_from_a_fresh_copy(queue, source):
    await queue.host("a")
    await queue.host("b")
    upload = await queue.admin.upload(source)
    script = "cat data; echo changed >data; [ $GPUFLEET_ATTEMPT = 2 ]"
    job = await queue.ended(await submit(queue, script, upload, directory="sub", nodes=2, retries=1))
    assert (state(job), job.attempt_count, sorted(job.instances)) == ("succeeded", 2, ["a", "b"])
    assert set((await queue.log(job.id)).splitlines()) == {"as it was"}


async def test_later_uploads_are_put_over_earlier_ones_and_never_through_a_link(queue, source):
    await queue.host("a")
    (source / "link").symlink_to("sub")
    whole, folder, file = [await queue.admin.upload(source / name) for name in ("", "sub", "secret")]
    places = (whole, (folder, "."), (file, "sub/data"), (file, "new/deep/file"))
    job = await queue.ended(await submit(queue, "cat data link/data new/deep/file", *places))
    assert await queue.log(job.id) == f"as it was\n{SECRET.decode() * 2}"
    job = await queue.ended(await submit(queue, "true", whole, (file, "link/file")))
    assert (job.reason_code, "'link' is a file or a link" in job.reason) == ("refused", True), job.reason


async def test_a_users_job_owns_its_copy_until_that_is_too_old(queue, source, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(queue.folder))
    await queue.host("a")
    alice = await queue.user("alice")
    script = 'echo result >"$PWD/sub/out" && stat -c %U . sub/data && pwd'
    job = await queue.ended(await submit(queue, script, await alice.upload(source), by=alice))
    [folder] = queue.folder.glob("*/*")
    assert await queue.log(job.id) == f"nobody\nnobody\n{folder}\n"
    assert (folder.stat().st_mode & 0o777, (folder / "sub/out").read_text()) == (0o700, "result\n")

    monkeypatch.setattr(results, "KEPT_SECONDS", -5)
    await queue.ended(await submit(queue, "true", await queue.admin.upload(source)))
    await eventually(lambda: not list((queue.shims["a"].state_dir / "results").iterdir()))
    assert not list(queue.folder.iterdir())


async def test_the_oldest_folders_go_when_they_take_too_much_of_the_disk(queue, source, monkeypatch):
    await queue.host("a")
    kept, upload = queue.shims["a"].state_dir / "results", await queue.admin.upload(source)
    monkeypatch.setattr(results, "MAX_SHARE", 2.5 * 2**20 / shutil.disk_usage(source).total)
    for number, (mib, left) in enumerate([(1, "1"), (1, "12"), (1, "23"), (3, "4")], 1):
        await queue.ended(await submit(queue, f"head -c {mib}M /dev/urandom >out; chmod 500 .", upload))
        await eventually(lambda number=number: list(kept.glob(f"job-{number}-*/bytes")))
        await eventually(lambda left=left: sorted(one.name[4] for one in kept.iterdir()) == list(left))


async def test_one_users_results_do_not_evict_anothers(queue, source, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(queue.folder))
    await queue.host("a")
    kept, alice = queue.shims["a"].state_dir / "results", await queue.user("alice")
    monkeypatch.setattr(results, "MAX_KEPT", 3)
    monkeypatch.setattr(results, "MAX_SHARE", 2**20 / shutil.disk_usage(source).total)
    await queue.ended(await submit(queue, "true", await alice.upload(source), by=alice))
    upload = await queue.admin.upload(source)
    for number, (mib, left) in enumerate([(0, "12"), (0, "123"), (0, "134"), (2, "15"), (0, "16")], 2):
        await queue.ended(await submit(queue, f"head -c {mib}M /dev/urandom >out", upload))
        await eventually(lambda number=number: list(kept.glob(f"job-{number}-*/bytes")))
        await eventually(lambda left=left: sorted(one.name[4] for one in kept.iterdir()) == list(left))


async def test_only_its_own_whole_upload_at_a_path_within_its_folder_is_taken(queue, source):
    await queue.host("a")
    alice, bob = await queue.user("alice"), await queue.user("bob")
    upload, file = await alice.upload(source), await alice.upload(source / "secret")
    for by, uploads, directory, words in [
        (bob, [upload], "", "no upload .* of yours"),
        (queue.admin, [upload], "", "no upload .* of yours"),
        (alice, [Upload(id="0" * 64)], "", "no upload .* of yours"),
        (alice, [Upload(id="\0")], "", "64 hexadecimal digits"),
        (alice, [Upload(refusal="It is too large.")], "", "It is too large"),
        (alice, [(upload, "/etc")], "", "folder of its own"),
        (alice, [(upload, "a/../..")], "", "folder of its own"),
        (alice, [(upload, "a\0")], "", "null character"),
        (alice, [upload], "/tmp", "cannot start in"),
        (alice, [file], "", "ends in its name"),
        (alice, [upload] * 65, "", "at most 64"),
    ]:
        with pytest.raises(errors.GpufleetError, match=words):
            await submit(queue, "true", *uploads, by=by, directory=directory)
    assert await queue.admin.list_jobs(all=True) == []


def test_a_cluster_takes_no_job_with_files_or_a_terminal():
    assert why_no_pod(JobSpec(container={"services": [{"image": "busybox"}]}), None) == ""
    for fields, words in (({"uploads": [{}]}, "uploaded files"), ({"tty": True}, "a terminal")):
        assert words in why_no_pod(JobSpec(container={"services": [{"image": "busybox"}]}, **fields), None)


async def test_a_host_whose_shim_takes_no_uploads_is_passed_over(queue, source, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr("gpufleet_shim.api.services.CAPABILITIES", ("jobs", "users", "watch_instance_info"))
        await queue.host("old")
    upload = await queue.admin.upload(source)
    with pytest.raises(errors.FailedPreconditionError, match="The shim on old is too old"):
        await submit(queue, "true", upload)
    await queue.host("young")
    jobs = await queue.admin.wait_jobs([await submit(queue, "true", upload, array="1-3")])
    assert [(state(job), *job.instances) for job in jobs] == [("succeeded", "young")] * 3


async def test_an_upload_is_kept_for_its_jobs_and_in_backups_and_no_longer(
    queue, services, source, db, tmp_path, monkeypatch
):
    await queue.host("a")
    await queue.stop("a")
    job_id = await submit(queue, "cat sub/data", await queue.admin.upload(source))
    (source / "sub/data").write_text("never submitted")
    await queue.admin.upload(source)
    assert (await rows(db, "upload"), await rows(db, "block_data")) == (2, 5)

    async def has(uploads, blocks):
        counts = [await rows(db, table) for table in ("upload", "block", "block_data")]
        return counts == [uploads, blocks, blocks]

    monkeypatch.setattr(keeping, "UNUSED_SECONDS", -5)
    await eventually(lambda: has(1, 3))
    await asyncio.to_thread(backups.back_up, services.database_url, tmp_path / "state", tmp_path / "backup")
    await queue.admin.cancel_jobs([job_id])
    await eventually(lambda: has(0, 0))

    await queue.inventory.stop()
    await asyncio.to_thread(
        backups.restore, services.database_url, tmp_path / "state", tmp_path / "backup", force=True
    )
    await queue.start("a")
    queue.use(await services.inventory())
    assert (state(await queue.ended(job_id)), await queue.log(job_id)) == ("succeeded", "as it was\n")


async def test_a_job_whose_files_the_database_has_lost_fails_and_says_so(queue, source, db):
    await queue.host("a")
    await queue.stop("a")
    job_id = await submit(queue, "true", await queue.admin.upload(source))
    await asyncio.to_thread(db.execute, f"DELETE FROM block_data WHERE length(sealed) = {len(SECRET) + 28}")
    await queue.start("a")
    job = await queue.ended(job_id)
    assert (job.reason_code, "Submit it again" in job.reason) == ("refused", True), job.reason


async def test_the_quota_counts_only_what_a_users_jobs_need(queue, source, monkeypatch):
    await queue.host("a")
    await queue.stop("a")
    alice, bob = await queue.user("alice"), await queue.user("bob")
    monkeypatch.setattr(manifest, "QUOTA_BYTES", 3 * 2**20)
    (source / "large").write_bytes(os.urandom(2 * 2**20))
    with monkeypatch.context() as earlier:
        earlier.setattr(keeping, "_now", lambda: int(time.time()) - 2 * keeping.LEAST_UNUSED_SECONDS)
        job_id = await submit(queue, "true", await alice.upload(source), by=alice)
    (source / "large").write_bytes(os.urandom(2 * 2**20))
    (source / "sub").rename(source.with_name("sub"))
    (source / "secret").unlink()
    with pytest.raises(errors.GpufleetError, match="quota"):
        await alice.upload(source)
    await bob.upload(source)
    await alice.cancel_jobs([job_id])
    assert (await alice.upload(source)).file_count == 1


@pytest.mark.own_database
async def test_uploads_leave_the_database_room_on_its_disk(queue, source, db, monkeypatch):
    await queue.host("a")
    usage = shutil.disk_usage(source)._replace(total=2**40, free=upload_rows.SPARED_BYTES + 2**20)
    monkeypatch.setattr(upload_rows, "disk_usage", lambda _: usage)
    (source / "large").write_bytes(os.urandom(2 * 2**20))
    with pytest.raises(errors.ResourceExhaustedError, match="disk of the inventory's database is too full"):
        await queue.admin.upload(source)
    assert (await rows(db, "block"), state(await queue.run("true"))) == (0, "succeeded")


async def test_a_host_without_room_holds_back_only_the_job_that_needs_it(queue, source, tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        await queue.host("a")
        (queue.shims["a"].state_dir / "uploads").symlink_to(disk)
        fill(disk)
        job_id = await submit(queue, "cat sub/data", await queue.admin.upload(source))
        assert "disk is too full" in (await queue.when(job_id, "unavailable")).reason
        assert state(await queue.run("true", "")) == "succeeded"
        (queue.shims["a"].state_dir / "uploads").unlink()
        assert ((await queue.ended(job_id)).attempt_count, await queue.log(job_id)) == (1, "as it was\n")


async def test_files_that_a_host_has_no_room_for_hold_back_no_others_and_the_follower_is_told(
    queue, source, monkeypatch
):
    monkeypatch.setattr(attempts, "FIRST_PAUSE_SECONDS", 3600)
    monkeypatch.setattr(attempts, "LONGEST_PAUSE_SECONDS", 3600)
    monkeypatch.setattr(logs, "_LOOK_AGAIN_SECONDS", 3600)
    await queue.host("a")
    await queue.stop("a")
    small, alice = await queue.admin.upload(source), await queue.user("alice")
    (source / "large").write_bytes(os.urandom(2**21))
    job_id = await submit(queue, "true", await queue.admin.upload(source))
    monkeypatch.setattr(UserUploads, "_free", lambda kept: 2**20 if "admin" in str(kept._blocks) else 2**30)
    with queue.client() as client:
        notes = (reply.note for reply in client.stream_job_logs(job_id, follow=True))
        assert "a is not online" in await asyncio.to_thread(next, notes)
        await queue.start("a")
        assert await asyncio.to_thread(any, ("disk is too full" in note for note in notes))
    assert state(await queue.ended(await submit(queue, "true", small))) == "succeeded"
    monkeypatch.setenv("TMPDIR", str(queue.folder))
    alices = await submit(queue, "true", await alice.upload(source), by=alice)
    assert state(await queue.ended(alices)) == "succeeded"


async def test_what_a_job_has_left_mounted_in_its_folder_is_not_deleted(queue, source, monkeypatch):
    # It skips the test without the right to mount.
    with_mounts("true")
    await queue.host("a")
    kept, upload = queue.shims["a"].state_dir / "results", await queue.admin.upload(source)
    monkeypatch.setattr(results, "KEPT_SECONDS", -5)
    try:
        job = await queue.ended(await submit(queue, f"mkdir 'a b' && mount --bind {source} 'a b'", upload))
        assert state(job) == "succeeded"
        await queue.ended(await submit(queue, "true", upload))
        await eventually(lambda: not list(kept.glob("job-2-*")))
        assert (source / "sub/data").exists()
    finally:
        for mount in kept.glob("*/*/a b"):
            await asyncio.to_thread(subprocess.run, ["umount", mount], check=True)
    await queue.ended(await submit(queue, "true", upload))
    await eventually(lambda: not list(kept.iterdir()))


async def test_files_can_be_sent_again_after_the_inventory_has_lost_its_key(queue, source, db):
    await queue.host("a")
    await queue.admin.upload(source)
    await asyncio.to_thread(db.execute, "UPDATE upload SET sealed_parts = substr(sealed_parts, 2)")
    job = await queue.ended(await submit(queue, "cat sub/data", await queue.admin.upload(source)))
    assert await queue.log(job.id) == "as it was\n"


async def test_many_send_the_same_files_at_once_while_other_jobs_run(queue, source, db):
    await queue.host("a")
    (source / "large").write_bytes(os.urandom(6 * 2**20))

    async def send_and_run():
        return await queue.ended(await submit(queue, "test -s large", await queue.admin.upload(source)))

    jobs = await asyncio.gather(
        *(send_and_run() for _ in range(6)), *(queue.run("true", "") for _ in range(6))
    )
    assert (set(map(state, jobs)), await rows(db, "block")) == ({"succeeded"}, 9)


async def test_a_task_has_its_files_where_it_names_them(queue, run, source, tmp_path, monkeypatch):
    await queue.host("a")
    (source / "sub/t.yml").write_text(
        "type: task\nrepos: [.]\nfiles: [../secret, 'data:in/copy']\nports: [6006, 8080:80]\n"
        "commands: ['cat data in/copy ../secret', '[ $DSTACK_WORKING_DIR = $PWD ]']\n"
    )
    monkeypatch.chdir(tmp_path)
    plan = await run("apply", "-f", "source/sub/t.yml", "--dry-run")
    assert "source/sub/data to task/in/copy" in plan.stdout and "Sent" not in plan.stderr
    queued = await run("apply", "-f", "source/sub/t.yml")
    assert (queued.stdout, "gpufleet forward job@1 6006 8080:80" in queued.stderr) == ("job@1\n", True)
    assert state(await queue.ended("job@1")) == "succeeded"
    assert await queue.log("job@1") == f"as it was\nas it was\n{SECRET.decode()}"


async def test_submit_refuses_before_it_sends(queue, run, source, db):
    await queue.host("a")
    for flags, status, words in [
        (("--upload", source / "missing"), 2, "does not exist"),
        (("--upload", source / "secret"), 2, "is a file"),
        (("--upload", source, "-w", "/tmp"), 2, "a folder within DIR"),
        (("--upload", source, "--gpu", "9"), 1, "No host could ever run"),
    ]:
        assert words in (await run("submit", *flags, "true", status=status)).stderr
    (source / "out").symlink_to("../elsewhere")
    assert "leads out" in (await run("submit", "--upload", source, "true", status=2)).stderr
    assert (await rows(db, "block"), await queue.admin.list_jobs(all=True)) == (0, [])


async def test_an_attached_task_has_its_port_on_this_machine(queue, shell, source):
    await queue.host("a")
    local, remote = free_port(), free_port()
    server = f"{sys.executable} -m http.server -b 127.0.0.1 {remote} &"
    task = {"type": "task", "repos": ["."], "ports": [f"{local}:{remote}"]}
    task["commands"] = [server, f"cd {queue.folder}", until("go"), "exit 3"]
    (source / "t.yml").write_text(json.dumps(task))
    shell.environment["GPUFLEET_SERVER"] = str(queue.inventory.address)
    attached = shell.start("apply", "-f", source / "t.yml", "--wait")

    async def page():
        with contextlib.suppress(httpx.TransportError):
            return (await browser.get(f"http://127.0.0.1:{local}/sub/data")).text

    async with httpx.AsyncClient(trust_env=False) as browser:
        assert await eventually(page) == "as it was\n"
    queue.release("go")
    assert await asyncio.to_thread(attached.popen.wait) == 3
    assert f"http://localhost:{local}" in attached.stderr
