import os
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet_shim.runtimes.process import records, spawning, status_file
from gpufleet_shim.runtimes.process.members import Process
from gpufleet_shim.runtimes.process.runtime import NotStartedError, Outcome, Result
from tests.support import needs
from tests.support.plain_processes import ESCAPING, is_gone, script
from tests.support.waiting import eventually


async def test_a_new_shim_adopts_a_job_and_does_not_start_it_again(jobs, tmp_path):
    launch = script("echo ran; until [ -e go ]; do sleep 0.02; done; exit 9", directory=str(tmp_path))
    job = await jobs.start_and_crash(launch)
    start_time = await jobs.runtime.start(job.folder, launch)
    (tmp_path / "go").touch()
    result = await job.wait()
    assert (result.outcome, result.exit_code, result.start_time) == (Outcome.EXITED, 9, start_time)
    assert await job.output() == "ran\n"


async def test_a_time_limit_holds_while_there_is_no_shim(jobs):
    job = await jobs.start_and_crash(script("sleep 600", time_limit_seconds=0.1))
    await eventually(lambda: not records.is_supervised(job.folder))
    assert (await job.wait()).outcome == Outcome.TIMED_OUT


async def test_a_supervisor_needs_none_of_the_old_shims_files(jobs, tmp_path):
    old = tmp_path / "old"
    shutil.copytree(needs.PROJECT / "services" / "gpufleet_shim", old / "gpufleet_shim")
    job = await jobs.start_and_crash(script(f"{ESCAPING} sleep 600", grace_seconds=0.05), packages=[old])
    assert str(old) in job.supervisor.cmdline()
    shutil.rmtree(old)
    pids = await job.lines(3)
    assert (await job.stop()).outcome == Outcome.STOPPED
    assert all(is_gone(int(pid)) for pid in pids)


async def test_a_job_that_was_never_asked_for_never_started(jobs):
    assert (await jobs.new().wait()).outcome == Outcome.NEVER_STARTED


@pytest.mark.parametrize("kept_bytes", [0, 1100, 8192])
async def test_a_start_that_was_cut_short_is_never_finished(jobs, kept_bytes):
    job = jobs.new()
    with records.created(job.folder, "", [], []) as files:
        os.ftruncate(files["status"], kept_bytes)
    with pytest.raises(NotStartedError, match="interrupted"):
        await jobs.runtime.start(job.folder, script("echo ran"))
    assert ((await job.wait()).outcome, await job.output()) == (Outcome.NEVER_STARTED, "")


async def test_a_supervisor_with_half_a_request_starts_nothing(jobs, monkeypatch):
    whole = spawning.marshal.dumps
    job = jobs.new()
    with records.created(job.folder, "", [], []) as files, monkeypatch.context() as patch:
        patch.setattr(spawning.marshal, "dumps", lambda request: whole(request)[:-1])
        request = spawning.request_for(script("echo ran")) | {"folder": str(job.folder)}
        child = spawning.Spawner().spawn("supervise", request, files)
    with child:
        assert ((await job.wait()).outcome, await job.output()) == (Outcome.NEVER_STARTED, "")


async def test_a_job_of_an_earlier_boot_is_lost_and_its_pid_means_nothing(jobs, monkeypatch):
    job = jobs.new()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stranger:  # noqa: ASYNC220
        with monkeypatch.context() as patch:
            patch.setattr(records, "_boot_id", lambda: "earlier")
            with records.created(job.folder, "", [], []) as files:
                identity = Process(stranger.pid).identity
                start = {"time": 5, "process": identity, "supervisor": identity}
                status_file.write(files["status"], status_file.START, start)
        result = await job.wait()
        assert stranger.poll() is None
    assert (result.outcome, result.start_time) == (Outcome.LOST, 5)
    assert result.message == "The host restarted while it ran."


async def test_a_status_file_of_format_1_stays_readable(jobs):
    job = jobs.new()
    job.folder.mkdir()
    start, result = b"time=5.0\nprocess=7@1\nend\n", b"outcome=timed_out\ntime=6.5\nexit_code=143\nend\n"
    content = (
        start.ljust(512, b"\n") + result.ljust(512, b"\n") + b"format=1\nboot=b\nend\n".ljust(7168, b"\n")
    )
    (job.folder / "process.status").write_bytes(content)
    assert await job.wait() == Result(Outcome.TIMED_OUT, end_time=6.5, start_time=5.0, exit_code=143)


@given(
    st.lists(
        st.sampled_from([b"outcome=", b"exited", b"time=", b"exit_code=", b"1", b"\n", b"end\n", b"\xff"])
    )
)
def test_a_damaged_status_file_still_gives_a_result(tmp_path_factory, words):
    folder = tmp_path_factory.mktemp("damaged")
    (folder / status_file.NAME).write_bytes(b"".join(words).ljust(512, b"\0")[:512] * 16)
    record = records.Record(folder)
    assert (record.result or record.conclude()).outcome in (Outcome.EXITED, Outcome.LOST)
