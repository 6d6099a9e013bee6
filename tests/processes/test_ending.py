import asyncio
import signal

import pytest

from gpufleet_shim.runtimes.log_files import MAX_LOG_BYTES, log_bytes
from gpufleet_shim.runtimes.log_writer import SEGMENTS, segment_numbers
from gpufleet_shim.runtimes.process.runtime import NotStartedError, Outcome
from tests.support.plain_processes import ESCAPING, fill, is_gone, script, small_disk
from tests.support.waiting import eventually

UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"


async def test_a_stop_gives_every_process_its_grace(any_jobs):
    child = "trap 'sleep 0.1; echo saved; exit' TERM; echo ready; while :; do sleep 0.02; done"
    job = await any_jobs.start(script(f'setsid sh -c "{child}" & wait', grace_seconds=600))
    await job.lines(1)
    result = await job.stop()
    assert (result.outcome, result.exit_code) == (Outcome.STOPPED, 143)
    assert await job.output() == "ready\nsaved\n"


async def test_a_job_that_ignores_sigterm_is_killed(any_jobs):
    job = await any_jobs.start(script(f"trap '' TERM; {ESCAPING} sleep 600", grace_seconds=0.05))
    pids = await job.lines(3)
    result = await job.stop()
    assert (result.outcome, result.exit_code) == (Outcome.STOPPED, 137)
    assert all(is_gone(int(pid)) for pid in pids)


async def test_a_suspended_job_is_woken_for_its_sigterm(jobs):
    job = await jobs.start(script("trap 'exit 7' TERM; kill -STOP $$", grace_seconds=600))
    await eventually(lambda: job.supervisor.children()[0].status() == "stopped")
    assert (await job.stop()).exit_code == 7


async def test_what_a_job_leaves_behind_ends_before_its_result(any_jobs, tmp_path):
    job = await any_jobs.start(script(ESCAPING + UNTIL_GO, directory=str(tmp_path), grace_seconds=0.05))
    pids = await job.lines(3)
    (tmp_path / "go").touch()
    result = await job.wait()
    assert (result.outcome, result.exit_code) == (Outcome.EXITED, 0)
    assert all(is_gone(int(pid)) for pid in pids)


async def test_a_time_limit_ends_a_job(jobs):
    job = await jobs.run(script("sleep 600", time_limit_seconds=0.05))
    assert (job.result.outcome, job.result.exit_code) == (Outcome.TIMED_OUT, 143)


async def test_the_longest_time_limit_is_no_trouble(jobs):
    job = await jobs.run(script("sleep 0.05", time_limit_seconds=315_576_000_000))
    assert (job.result.outcome, job.result.exit_code) == (Outcome.EXITED, 0)


async def test_a_stop_after_the_end_changes_nothing(jobs):
    job = await jobs.run(script("true"))
    assert await job.stop() == job.result


async def test_a_stop_during_the_start_is_not_lost(jobs):
    job = jobs.new()
    starting = asyncio.create_task(jobs.runtime.start(job.folder, script("sleep 600", grace_seconds=600)))
    await asyncio.sleep(0)
    assert (await job.stop()).outcome == Outcome.STOPPED
    await starting


async def test_a_flood_keeps_its_beginning_and_its_end_and_can_be_stopped(jobs):
    flood = "trap 'echo last; exit' TERM; echo first; yes $(seq -s x 500) & wait"
    job = await jobs.start(script(flood))
    await eventually(lambda: max(segment_numbers(job.folder), default=0) >= SEGMENTS)
    assert (await job.stop()).outcome == Outcome.STOPPED
    assert MAX_LOG_BYTES * 0.9 < log_bytes(job.folder) <= MAX_LOG_BYTES
    output = await job.output()
    assert (output[:6], "last\n" in output[-(2**21) :]) == ("first\n", True)
    assert "bytes of output were dropped here" in await job.output(stderr=True)


async def test_a_flood_does_not_delay_the_time_limit(jobs):
    job = await jobs.run(script("trap '' TERM; yes >&2 & yes", time_limit_seconds=0.05, grace_seconds=0))
    assert job.result.outcome == Outcome.TIMED_OUT


async def test_the_shim_ends_what_a_killed_supervisor_leaves(any_jobs):
    job = await any_jobs.start(script(f"{ESCAPING} env -i sleep 600 & echo $!; echo $$; wait"))
    bystander = await any_jobs.start(script("sleep 600"))
    pids = await job.lines(5)
    job.supervisor.kill()
    result = await job.wait()
    assert (result.outcome, result.exit_code) == (Outcome.LOST, None)
    assert "supervisor was killed" in result.message
    assert all(is_gone(int(pid)) for pid in pids)
    assert await job.wait() == result
    assert (await bystander.stop()).outcome == Outcome.STOPPED


async def test_a_supervisor_that_is_told_to_end_ends_its_job_first(jobs):
    job = await jobs.start(script("echo $$; exec sleep 600"))
    [pid] = await job.lines(1)
    job.supervisor.send_signal(signal.SIGTERM)
    result = await job.wait()
    assert (result.outcome, result.exit_code, is_gone(int(pid))) == (Outcome.LOST, None, True)


async def test_a_full_disk_refuses_a_start(jobs, tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        fill(disk)
        with pytest.raises(NotStartedError, match=r"disk .* is full"):
            await jobs.start(script("touch ran", directory=str(tmp_path)), disk / "job")
    assert not (tmp_path / "ran").exists()


async def test_a_full_disk_costs_a_job_only_output(jobs, tmp_path):
    launch = script(f"echo first; {UNTIL_GO}; head -c 3000000 /dev/zero && exit 4", directory=str(tmp_path))
    with small_disk(tmp_path / "disk") as disk:
        job = await jobs.start(launch, disk / "job")
        await job.lines(1)
        fill(disk)
        (tmp_path / "go").touch()
        result = await job.wait()
        assert (result.outcome, result.exit_code) == (Outcome.EXITED, 4)
        assert result.message == "Some of its output is lost, as the disk was full or failed."
        assert (await job.output()).startswith("first\n")
