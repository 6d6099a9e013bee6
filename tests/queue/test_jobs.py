"""Jobs from their submission to their logs, through a real inventory and real shims."""

import asyncio
import time
from datetime import timedelta

import pytest

from gpufleet import errors
from gpufleet_inventory.store import database, job_rows
from gpufleet_inventory.store.transactions import Transactions
from tests.support.jobs import state, until
from tests.support.waiting import eventually


async def test_twenty_jobs_on_six_gpus_all_run_once_and_leave_their_results(queue):
    await queue.host("a", 4)
    await queue.host("b", 2)
    script = (
        'flock -n "$CUDA_VISIBLE_DEVICES" sh -c "echo $GPUFLEET_JOB_ID >>ran; echo $CUDA_VISIBLE_DEVICES"'
    )
    ids = await asyncio.gather(*(queue.submit(script) for _ in range(20)))
    jobs = await queue.admin.wait_jobs(ids)
    assert [(state(job), job.exit_code, job.attempt_count) for job in jobs] == [("succeeded", 0, 1)] * 20
    assert sorted(queue.lines("ran")) == sorted(ids) and len(set(ids)) == 20
    for job in jobs[::7]:
        assert await queue.log(job.id) == f"{job.accelerator_ids[0]}\n"
        times = [time.ToNanoseconds() for time in (job.submit_time, job.start_time, job.end_time)]
        assert times[0] and times == sorted(times) and job.instances[0] in "ab"
    assert await queue.admin.list_jobs() == [] and len(await queue.admin.list_jobs(all=True)) == 20
    await eventually(queue.is_idle)


async def test_an_array_keeps_to_its_cap_and_what_comes_after_waits_for_all_of_it(queue):
    await queue.host("a", 4)
    array = await queue.submit(f"{until('go')}; echo $GPUFLEET_ARRAY_INDEX >>ran", array="0-6:2,9%2")
    after = await queue.submit("wc -l <ran", after=[array])
    await queue.when(f"{array}.2", "running")
    await queue.when(f"{array}.0", "running")
    jobs = await queue.admin.list_jobs()
    assert [job.reason_code for job in jobs] == ["", "", *["array_limit"] * 3, "dependency"]
    assert array in jobs[-1].reason
    queue.release("go")
    assert await queue.log(after, follow=True) == "5\n"
    assert sorted(queue.lines("ran")) == list("02469")
    with pytest.raises(errors.InvalidArgumentError, match=f"is an array.*{array}.0"):
        await queue.admin.get_job(array)


async def test_a_failure_cancels_the_whole_chain_that_waits_for_it(queue):
    await queue.host("a")
    first = await queue.submit(f"{until('go')}; exit 3")
    second = await queue.submit("touch ran", after=[first], array="1-2")
    third = await queue.submit("touch ran", after=[second.removeprefix("job@")])
    queue.release("go")
    failed, *cancelled = sorted(await queue.admin.wait_jobs([first, second, third]), key=lambda job: job.id)
    assert (state(failed), failed.exit_code, failed.reason) == ("failed", 3, "On a: It exited with status 3.")
    late = await queue.run("touch ran", after=[first])
    assert {(state(job), job.reason_code) for job in (*cancelled, late)} == {
        ("cancelled", "dependency_failed")
    }
    assert late.reason == f"It was to run after {first}, which has failed."
    assert not late.HasField("exit_code") and not (queue.folder / "ran").exists()


async def test_retries_run_it_again_and_keep_each_attempts_log(queue):
    await queue.host("a")
    job = await queue.run("echo try $GPUFLEET_ATTEMPT; [ $GPUFLEET_ATTEMPT = 3 ]", retries=5)
    assert (state(job), job.attempt_count) == ("succeeded", 3) and "Attempt 2 failed" in job.reason
    assert await queue.log(job.id) == "try 1\ntry 2\ntry 3\n"
    job = await queue.run("exit 7", retries=1)
    assert (state(job), job.attempt_count, job.exit_code) == ("failed", 2, 7)


async def test_a_job_that_ignores_sigterm_is_killed_at_its_limit_and_is_not_retried(queue):
    await queue.host("a")
    job = await queue.run(f"trap 'echo term' TERM; {until('never')}", seconds=1.5, grace=0.5, retries=3)
    assert (state(job), job.exit_code, job.attempt_count) == ("timed_out", 137, 1)
    assert "term" in await queue.log(job.id)
    await eventually(queue.is_idle)


async def test_a_cancel_keeps_the_log_and_frees_the_gpu(queue):
    await queue.host("a")
    running = await queue.submit(f"echo begun; {until('never')}", retries=3)
    array, spared = await queue.submit("touch ran", array="1-3"), await queue.submit("true")
    await queue.printed(running, "begun")
    assert (await queue.admin.cancel_jobs([array, running])).cancelled_count == 4
    jobs = await queue.admin.wait_jobs([running, array])
    assert {(state(job), job.reason) for job in jobs} == {("cancelled", "An admin has cancelled it.")}
    assert (await queue.log(running)).startswith("begun\n")
    assert state(await queue.ended(spared)) == "succeeded" and not (queue.folder / "ran").exists()
    assert (await queue.admin.cancel_jobs([spared])).cancelled_count == 0
    assert state(await queue.admin.get_job(spared)) == "succeeded"


async def test_a_repeated_request_makes_no_second_job_and_cancels_no_later_one(queue):
    await queue.host("a")
    spec = queue.spec(until("go"), array="1-2")
    replies = await asyncio.gather(*(queue.admin.submit_job(spec, request_id="once") for _ in range(5)))
    assert {tuple(job.id for job in jobs) for jobs in replies} == {("job@1.1", "job@1.2")}
    with pytest.raises(errors.InvalidArgumentError, match="'once' was used for another request"):
        await queue.admin.submit_job(queue.spec("true"), request_id="once")
    await queue.admin.cancel_jobs(user="", request_id="all")
    later = await queue.submit(until("go"))
    assert (await queue.admin.cancel_jobs(user="", request_id="all")).cancelled_count == 2
    queue.release("go")
    assert state(await queue.ended(later)) == "succeeded"


async def test_each_waiting_job_says_why_and_when_and_allocate_does_not_jump_its_reservation(queue):
    await queue.host("a", 2)
    first = await queue.when(await queue.submit(until("go"), seconds=3600), "running")
    large = await queue.submit("true", "2", seconds=600)
    behind = await queue.submit("true")
    short = await queue.run("true", seconds=60)
    assert state(short) == "succeeded"
    large, behind = await queue.admin.get_job(large), await queue.admin.get_job(behind)
    assert large.reason_code == "resources" and f"held by {first.id}" in large.reason
    assert f"the reservation for {large.id}" in behind.reason and "reservation" not in large.reason
    waits = [job.estimated_start_time.seconds - first.start_time.seconds for job in (large, behind)]
    assert waits == [pytest.approx(3600, abs=2), pytest.approx(4200, abs=2)]
    with pytest.raises(errors.ResourceExhaustedError, match=f"the reservation for {large.id}"):
        await queue.admin.allocate("1")
    await queue.admin.cancel_jobs([large.id])
    assert state(await queue.ended(behind.id)) == "succeeded"


async def test_a_job_starts_when_an_allocation_expires_or_a_cordon_is_lifted(queue):
    await queue.host("a")
    await queue.admin.cordon("a", reason="repairs")
    job_id = await queue.submit("true")
    assert "a is cordoned (repairs)" in (await queue.admin.get_job(job_id)).reason
    await queue.admin.uncordon("a")
    assert state(await queue.ended(job_id)) == "succeeded"
    allocation = await queue.admin.allocate("1", lifetime=timedelta(seconds=1))
    job = await queue.run("true")
    assert job.start_time.ToNanoseconds() >= allocation.expire_time.ToNanoseconds()


async def test_cpus_are_counted(queue):
    await queue.host("a", 2, cpus=4)
    await queue.when(await queue.submit(until("go"), cpus=3), "running")
    second = await queue.when(await queue.submit("true", cpus=2), "resources")
    assert "too many of the CPUs" in second.reason
    queue.release("go")
    assert state(await queue.ended(second.id)) == "succeeded"


async def test_a_folder_that_every_host_lacks_fails_the_array_and_is_named(queue):
    await queue.host("a")
    await queue.host("b", 3)
    arrays = [await queue.submit("true", directory="/no/such", array="1-6") for _ in range(5)]
    for job in await queue.admin.wait_jobs(arrays):
        assert (state(job), job.reason_code, job.attempt_count) == ("failed", "refused", 0)
        assert all(words in job.reason for words in ("No host can run it.", "On a:", "On b:", "/no/such"))
    await eventually(queue.is_idle)


async def test_several_nodes_start_together_and_end_when_one_fails(queue):
    await queue.host("a", 2)
    await queue.host("b", 2)
    blocker = await queue.submit(until("free"), instance="b")
    await queue.when(blocker, "running")
    told = "$GPUFLEET_NODE_RANK/$GPUFLEET_NODES $PET_NODE_RANK/$PET_NNODES $PET_NPROC_PER_NODE"
    script = f"echo {told} $MASTER_ADDR:$MASTER_PORT >>ran; {until('fail$GPUFLEET_NODE_RANK')}; exit 5"
    job_id = await queue.submit(script, "2", nodes=2)
    await queue.when(job_id, "resources")
    assert not queue.lines("ran")
    queue.release("free")
    await eventually(lambda: len(queue.lines("ran")) == 2)
    (first, address), (second, same) = (line.rsplit(" ", 1) for line in sorted(queue.lines("ran")))
    assert (first, second, address) == ("0/2 0/2 2", "1/2 1/2 2", same)
    assert address.startswith("127.0.0.1:") and int(address.partition(":")[2])
    queue.release("fail1")
    job = await queue.ended(job_id)
    assert (state(job), job.exit_code, len(job.accelerator_ids)) == ("failed", 5, 4)
    assert job.reason == f"On {job.instances[1]}: It exited with status 5."
    await eventually(queue.is_idle)


async def test_a_followed_log_says_what_it_waits_for(queue):
    await queue.host("a")
    await queue.submit(until("go"))
    job_id = await queue.submit("echo out; echo err >&2")
    [reply] = await queue.admin.stream_job_logs(job_id)
    assert reply.note == f"{job_id} has not started yet."

    def follow():
        with queue.client() as client:
            replies = client.stream_job_logs(job_id, follow=True)
            note = next(replies).note
            queue.release("go")
            return note, [(reply.log.stderr, reply.log.data) for reply in replies if reply.log.data]

    note, pieces = await asyncio.to_thread(follow)
    assert note.startswith("It waits for 1 GPU") and sorted(pieces) == [(False, b"out\n"), (True, b"err\n")]


async def test_a_listing_is_paged_and_filtered(queue):
    await queue.host("a")
    await queue.admin.cordon("a")
    await queue.admin.submit_job(queue.spec("true", array="1-2500"), owner="ana")
    await queue.admin.submit_job(queue.spec("true", name="last"), owner="ben")
    ids = [job.id for job in await queue.admin.list_jobs()]
    assert ids == [*(f"job@1.{index}" for index in range(1, 2501)), "job@2"]
    assert [job.id for job in await queue.admin.list_jobs(user="ben")] == ["job@2"]
    assert [job.id for job in await queue.admin.list_jobs(id="1.7")] == ["job@1.7"]
    assert (await queue.admin.get_job("last")).id == "job@2"
    assert (await queue.admin.cancel_jobs(user="ana")).cancelled_count == 2500
    assert len(await queue.admin.wait_jobs(["1"])) == 2500
    for unknown in ("3", "2.0", "1.0", "nothing", "\0"):
        with pytest.raises(errors.NotFoundError, match="There is no job"):
            await queue.admin.get_job(unknown)


async def test_old_jobs_are_forgotten_and_their_numbers_are_not_used_again(queue, db, monkeypatch):
    await queue.host("a")
    waiting = await queue.submit(until("go"), None)
    for _ in range(3):
        await queue.run("true")

    def sweep(hours_later):
        with database.connected(db.location) as engine:
            Transactions(engine).run(
                lambda session: job_rows.forget_old(session, time.time() + hours_later * 3600)
            )

    async def kept(hours_later):
        await asyncio.to_thread(sweep, hours_later)
        return [job.id for job in await queue.admin.list_jobs(all=True)]

    assert len(await kept(24 * 29)) == 4
    monkeypatch.setattr(job_rows, "KEPT_JOBS", 2)
    assert len(await kept(0)) == 4
    assert await kept(2) == [waiting, "job@3", "job@4"]
    assert await kept(24 * 31) == [waiting]
    assert await queue.submit("true") == "job@5"
