import asyncio
import os
import pwd
import resource
import subprocess
import sys
import time

import psutil
import pytest

from gpufleet_shim.runtimes.process import members, supervisor
from gpufleet_shim.runtimes.process.runtime import Launch, NotStartedError, Outcome
from tests.support import needs
from tests.support.plain_processes import script, with_mounts


async def test_a_job_has_its_status_its_times_and_both_streams(any_jobs):
    before = time.time()
    job = await any_jobs.run(script("echo out; echo err >&2; exit 3"))
    assert (job.result.outcome, job.result.exit_code, job.result.message) == (Outcome.EXITED, 3, "")
    assert before <= job.result.start_time <= job.result.end_time <= time.time()
    assert (await job.output(), await job.output(stderr=True)) == ("out\n", "err\n")


async def test_a_signal_gives_128_and_its_number(jobs):
    job = await jobs.run(script("kill -USR1 $$"))
    assert (job.result.outcome, job.result.exit_code) == (Outcome.EXITED, 138)


async def test_a_job_gets_exactly_its_environment_folder_and_umask(jobs, tmp_path):
    environment = {"A": "one\ntwo=é", "LARGE": "x" * 100_000}
    job = await jobs.run(Launch(command=["env", "-0"], directory="/", environment=environment))
    seen = dict(entry.split("=", 1) for entry in (await job.output()).split("\0")[:-1])
    seen.pop(members.TAG_VARIABLE, None)
    assert seen == environment
    job = await jobs.run(script("pwd; umask", directory=str(tmp_path), umask=0o027))
    assert await job.output() == f"{tmp_path}\n0027\n"


async def test_a_job_inherits_no_descriptor_and_no_signal_setting(jobs):
    job = await jobs.run(script("ls /proc/$$/fd; readlink /proc/$$/fd/0; ulimit -n"))
    open_files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 65536)
    assert (await job.output()).split() == ["0", "1", "2", "/dev/null", str(open_files)]
    job = await jobs.run(Launch(command=["grep", "^Sig[BI]", "/proc/self/status"], directory="/"))
    # The C library keeps the signals 32 and 33 to itself.
    assert [int(mask, 16) & ~(3 << 31) for mask in (await job.output()).split()[1::2]] == [0, 0]


async def test_secrets_reach_neither_the_supervisors_own_settings_nor_the_disk(jobs, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("raise SystemExit")
    environment = {"TOKEN": "hunter2", "PYTHONPATH": str(tmp_path), "PYTHONHOME": "/hunter2"}
    job = await jobs.start(script("sleep 600 # hunter2", environment=environment, directory=str(tmp_path)))
    assert "hunter2" not in f"{job.supervisor.cmdline()} {job.supervisor.environ()}"
    assert job.supervisor.cwd() == "/"
    await job.stop()
    for file in job.folder.iterdir():
        assert file.stat().st_mode & 0o077 == 0
        assert file.is_fifo() or b"hunter2" not in file.read_bytes()


@pytest.mark.parametrize(
    ("command", "content", "mode", "status", "said"),
    [
        ("absent", b"", 0o755, 127, "gpufleet: cannot run absent: command not found\n"),
        ("./absent", b"", 0o755, 127, "gpufleet: cannot run ./absent: command not found\n"),
        ("tool", b"#!/bin/sh", 0o644, 126, "gpufleet: cannot run tool: Permission denied\n"),
        ("tool", b"#!/absent", 0o755, 126, "gpufleet: cannot run tool: its interpreter was not found\n"),
        ("tool", b"\0\1\2", 0o755, 126, "gpufleet: cannot run tool: Exec format error\n"),
        ("/", b"", 0o755, 126, "gpufleet: cannot run /: Permission denied\n"),
        ("tool", b"exit 5", 0o755, 5, ""),
    ],
)
async def test_a_command_is_found_as_a_shell_finds_it(jobs, tmp_path, command, content, mode, status, said):
    (tmp_path / "tool").write_bytes(content)
    (tmp_path / "tool").chmod(mode)
    environment = {"PATH": f"/absent:{tmp_path}"}
    job = await jobs.run(Launch(command=[command], directory=str(tmp_path), environment=environment))
    assert (job.result.outcome, job.result.exit_code, job.result.message) == (Outcome.EXITED, status, "")
    assert await job.output(stderr=True) == said


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"directory": "/hunter2"}, "folder does not exist"),
        ({"directory": "/etc/passwd"}, "folder does not exist"),
        ({"directory": "hunter2"}, "not an absolute path"),
        ({"command": []}, "no command"),
        ({"command": ["hunter2\0"]}, "NUL"),
        ({"environment": {"hunter2=": ""}}, "variables"),
        ({"account": "no-such-account"}, "no account no-such-account"),
        ({"account": "root"}, "no user's job runs as root"),
        ({"account": "nobody", "directory": "/proc/1/fd"}, "nobody cannot enter the job's folder"),
    ],
)
async def test_a_check_and_a_start_refuse_alike(jobs, settings, reason):
    if "account" in settings:
        needs.root_user()
    launch, job = script("echo ran", **settings), jobs.new()
    with pytest.raises(NotStartedError, match=reason) as checked:
        await jobs.runtime.check(launch)
    for _ in range(2):
        with pytest.raises(NotStartedError) as started:
            await jobs.runtime.start(job.folder, launch)
        assert str(started.value) == str(checked.value)
    result = await job.wait()
    assert result.outcome in (Outcome.REFUSED, Outcome.NEVER_STARTED)
    assert (result.start_time, result.exit_code, await job.output()) == (None, None, "")
    assert "hunter2" not in f"{checked.value} {result}"


async def test_a_check_runs_nothing(jobs, tmp_path):
    await jobs.runtime.check(script("touch ran", directory=str(tmp_path)))
    assert not (tmp_path / "ran").exists()


async def test_a_shim_that_is_not_root_runs_only_admins_jobs(jobs, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: pwd.getpwnam("nobody").pw_uid)
    support = await jobs.runtime.support()
    assert (support.account, support.for_users, support.fenced) == ("nobody", False, False)
    assert support.unfenced_reason == "The shim does not run as root."
    with pytest.raises(NotStartedError, match="only for admins"):
        await jobs.start(script("true", account="nobody"))
    assert (await jobs.run(script("true"))).result.exit_code == 0


async def test_a_users_job_has_the_accounts_ids_and_groups(jobs, tmp_path):
    (tmp_path / "group").write_text("lab:x:4242:daemon,nobody\nother:x:4243:daemon\n")
    wrapper = with_mounts(f"mount --bind {tmp_path}/group /etc/group")
    launch = script("grep -E '^(Uid|Gid|Groups|CapEff)' /proc/self/status >/dev/stdout", account="nobody")
    job = await jobs.start_and_crash(launch, wrapper=wrapper)
    assert (await job.wait()).exit_code == 0
    seen = [[int(word) for word in line.split()[1:]] for line in (await job.output()).splitlines()]
    nobody = pwd.getpwnam("nobody")
    assert seen == [[nobody.pw_uid] * 4, [nobody.pw_gid] * 4, sorted([4242, nobody.pw_gid]), [0]]


async def test_a_users_job_reaches_neither_its_supervisor_nor_its_record(jobs):
    needs.root_user()
    tries = ["kill -0 $PPID", "cat /proc/$PPID/environ", "ls /proc/$PPID/fd", f"ls {jobs.folder}/job-0"]
    job = await jobs.run(script("\n".join(f"{command} || echo no" for command in tries), account="nobody"))
    assert (await job.output()).split() == ["no"] * len(tries)


async def test_a_job_starts_once_however_often_it_is_asked_for(jobs, tmp_path):
    launch, job = script("echo ran >>runs", directory=str(tmp_path)), jobs.new()
    times = await asyncio.gather(*(jobs.runtime.start(job.folder, launch) for _ in range(3)))
    result = await job.wait()
    assert {*times, await jobs.runtime.start(job.folder, launch)} == {result.start_time}
    assert (tmp_path / "runs").read_text() == "ran\n"


async def test_jobs_side_by_side_leave_no_descriptor_and_no_zombie(jobs):
    await jobs.run(script("true"))
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    ran = await asyncio.gather(*(jobs.run(script(f"exit {code}", cpus=1)) for code in range(20)))
    assert [job.result.exit_code for job in ran] == list(range(20))
    assert len(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208
    for job in ran:
        with pytest.raises(psutil.NoSuchProcess):
            job.supervisor.status()


def test_a_supervisor_imports_nothing_slow():
    code = f"import sys; sys.path.append(sys.argv[1]); import {supervisor.__name__}; print(*sys.modules)"
    command = [sys.executable, "-I", "-S", "-c", code, str(needs.PROJECT / "services")]
    modules = set(subprocess.check_output(command, text=True).split())
    assert not modules & {"typing", "contextlib", "collections", "enum", "re", "ctypes", "pathlib"}
