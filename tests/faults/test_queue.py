"""Faults that would stop the queue, or cost a job, and that a seed meets only by chance."""

import errno
import os

import pytest

from gpufleet.common.v1.execution_pb2 import ENDING_EXITED, EXECUTION_STATE_RUNNING, Execution
from gpufleet.shim.v1.instance_info_service_pb2 import WatchInstanceInfoResponse
from tests.support.jobs import queue as queue
from tests.support.jobs import state, until
from tests.support.services import info_of
from tests.support.waiting import eventually


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


async def test_a_job_ends_after_the_one_that_waited_for_it_was_cancelled(queue):
    await queue.host("a")
    first = await queue.submit(until("go"))
    await queue.admin.cancel_jobs([await queue.submit("true", after=[first])])
    queue.release("go")
    assert state(await queue.ended(first)) == "succeeded"


@pytest.mark.parametrize("writer", ["jobs.records.RecordStore.save", "runtimes.process.records.created"])
async def test_jobs_wait_while_a_hosts_disk_is_full(queue, monkeypatch, writer):
    await queue.host("a")
    with monkeypatch.context() as full:
        full.setattr(f"gpufleet_shim.{writer}", no_space)
        array = await queue.submit("echo $GPUFLEET_JOB_ID $GPUFLEET_ATTEMPT >>ran", array="1-2")

        async def says_why():
            job = await queue.admin.get_job(f"{array}.1")
            assert state(job) == "pending", job
            return "No space" in job.reason or "is full" in job.reason

        await eventually(says_why)
    assert list(map(state, await queue.admin.wait_jobs([array]))) == ["succeeded"] * 2
    assert queue.lines("ran") == [f"{array}.1 1", f"{array}.2 1"]


async def test_a_job_that_succeeds_says_that_some_of_its_output_is_lost(queue):
    await queue.host("a")
    job_id = await queue.submit(f"{until('go')}; echo result")
    await queue.when(job_id, "running")
    [folder] = (queue.shims["a"].state_dir / "executions").glob("job-*")
    (folder / "log.0").symlink_to("/dev/full")
    queue.release("go")
    job = await queue.ended(job_id)
    assert (state(job), job.reason_code, "output is lost" in job.reason) == ("succeeded", "", True)


async def test_a_shim_that_can_only_be_read_makes_no_job(queue, services, inventory):
    await queue.host("a")
    rogue = await services.peer("watch")
    await inventory.add(rogue.address, "rogue")
    report = WatchInstanceInfoResponse(info=info_of(hostname="busy"))
    report.usage.executions.extend(
        [
            Execution(id="run-1", state=EXECUTION_STATE_RUNNING, start_time={"seconds": 1}),
            Execution(id="run-2", ending=ENDING_EXITED),
        ]
    )
    rogue.report(report.SerializeToString())
    await inventory.when("rogue", lambda now: now.info.hostname == "busy")
    own = await queue.run("true")
    assert [job.id for job in await queue.admin.list_jobs(all=True)] == [own.id]
    await inventory.remove("rogue", force=True)
