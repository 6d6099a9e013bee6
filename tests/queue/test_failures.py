"""Jobs whose host, GPU or inventory fails."""

import asyncio
import os
import shutil

import pytest

from gpufleet import errors
from gpufleet.common.v1.allocation_pb2 import Allocation
from gpufleet.common.v1.execution_pb2 import EXECUTION_STATE_RUNNING, Execution
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.usage_pb2 import Usage
from gpufleet.shim.v1.instance_info_service_pb2 import WatchInstanceInfoResponse
from gpufleet_inventory.store import backups
from gpufleet_rpc.addresses import UnixAddress
from gpufleet_sim.nvidia import add_nvidia
from tests.support.jobs import state, until
from tests.support.services import online
from tests.support.waiting import eventually

NOTES_ITSELF = "echo $GPUFLEET_JOB_ID $GPUFLEET_ATTEMPT >>ran"


async def test_a_job_on_a_silent_host_is_started_nowhere_else_and_its_result_comes_later(queue):
    await queue.host("a")
    job_id = await queue.submit(f"{NOTES_ITSELF}; {until('go')}; echo done", retries=3)
    await queue.when(job_id, "running")
    await queue.host("b")
    await queue.stop("a")
    job = await queue.when(job_id, "host_silent")
    assert state(job) == "running" and "gpufleet host rm --force a" in job.reason
    assert (await queue.run("true")).instances == ["b"]
    with pytest.raises(errors.UnavailableError, match="Its log is on a"):
        await queue.log(job_id)
    with pytest.raises(errors.FailedPreconditionError, match=job_id):
        await queue.admin.remove_instance("a")
    queue.release("go")
    await queue.start("a")
    assert await queue.log(job_id, follow=True) == "done\n"
    assert state(await queue.ended(job_id)) == "succeeded" and queue.lines("ran") == [f"{job_id} 1"]


async def test_a_job_is_queued_again_once_its_host_is_declared_dead_and_is_stopped_there_if_it_returns(queue):
    await queue.host("a", 2)
    script = (
        f"{NOTES_ITSELF}; trap 'echo stopped >>ends; exit' TERM; [ $GPUFLEET_ATTEMPT = 2 ] || {until('go')}"
    )
    retried, lost = await queue.submit(script, retries=1), await queue.submit(script)
    await eventually(lambda: len(queue.lines("ran")) == 2)
    await queue.when(lost, "running")
    await queue.host("b")
    await queue.stop("a")
    await queue.admin.remove_instance("a", force=True)
    retried, lost = await queue.ended(retried), await queue.ended(lost)
    assert (state(retried), retried.instances, state(lost), lost.reason_code) == (
        "succeeded",
        ["b"],
        "failed",
        "host_failed",
    )
    assert "On a: An admin has removed the host" in retried.reason and not lost.HasField("exit_code")
    await queue.start("a")
    await queue.inventory.add(f"unix:{queue.shims['a'].state_dir}/shim.sock", "a")
    await eventually(lambda: queue.lines("ends") == ["stopped"] * 2)
    await eventually(queue.is_idle)
    assert len(await queue.admin.list_jobs(all=True)) == 2


async def test_a_log_is_read_again_once_its_host_is_back_in_the_fleet(queue):
    await queue.host("a")
    job = await queue.run("echo kept")
    await eventually(queue.is_idle)
    await queue.admin.remove_instance("a")
    with pytest.raises(errors.NotFoundError, match="removed from the fleet"):
        await queue.log(job.id)
    await queue.inventory.add(f"unix:{queue.shims['a'].state_dir}/shim.sock", "renamed")
    await queue.inventory.when("renamed", online)
    assert await queue.log(job.id) == "kept\n"


async def test_a_job_whose_shim_has_lost_its_state_is_not_started_again(queue):
    await queue.host("a")
    job_id = await queue.submit(f"{NOTES_ITSELF}; {until('go')}", retries=3)
    await queue.when(job_id, "running")
    state_dir = queue.shims["a"].state_dir
    await queue.stop("a")
    kept = state_dir.rename(state_dir.with_name("lost"))
    await queue.start("a")
    job = await queue.ended(job_id)
    assert (state(job), job.reason_code, job.attempt_count) == ("failed", "lost", 1)
    # Its own shim clears up after it.
    await queue.stop("a")
    shutil.rmtree(state_dir)
    kept.rename(state_dir)
    await queue.start("a")


async def test_a_job_whose_gpu_fails_says_so_with_the_xid_and_runs_again_elsewhere(queue):
    await queue.host("a", 2)
    await queue.stop("a")
    await queue.start("a", refresh=0.1)
    job_id = await queue.submit(f"[ $GPUFLEET_ATTEMPT = 2 ] || {until('go')}", retries=1)
    [gpu_id] = (await queue.when(job_id, "running")).accelerator_ids
    await queue.host("b", 4)
    [index] = [gpu.index for gpu in (await queue.inventory.get("a")).info.accelerators if gpu.id == gpu_id]
    add_nvidia(queue.trees["a"], count=2, lost=[index])
    job = await queue.ended(job_id)
    assert (state(job), job.instances, job.attempt_count) == ("succeeded", ["b"], 2)
    assert "Xid 79" in job.reason and "On a" in job.reason


async def test_the_queue_goes_on_after_a_restart_of_the_inventory(queue, services):
    await queue.host("a")
    array = await queue.submit(f"{NOTES_ITSELF}; {until('go')}", array="1-3")
    after = await queue.submit(NOTES_ITSELF, after=[array])
    await queue.when(f"{array}.1", "running")
    await queue.inventory.stop()
    queue.release("go")
    queue.use(await services.inventory())
    assert state(await queue.ended(after)) == "succeeded"
    assert queue.lines("ran") == [
        f"{job_id} 1" for job_id in (f"{array}.1", f"{array}.2", f"{array}.3", after)
    ]


async def test_a_job_that_cannot_be_stored_is_not_acknowledged_and_an_ending_waits_for_room(queue, db):
    await queue.host("a")
    job_id = await queue.submit(f"{until('go')}; touch ended; exit 4")
    await queue.when(job_id, "running")
    with db.full():
        with pytest.raises(errors.UnavailableError, match="disk full"):
            await queue.submit("true")
        queue.release("go")
        await eventually((queue.folder / "ended").exists)
    assert (await queue.ended(job_id)).exit_code == 4
    assert [job.id for job in await queue.admin.list_jobs(all=True)] == [job_id]


async def test_after_a_restore_what_has_started_since_the_backup_is_not_started_again(
    queue, services, tmp_path
):
    await queue.host("a", 2)
    await queue.admin.cordon("a")
    before = await queue.submit(f"{NOTES_ITSELF}; {until('go')}")
    where = services.database_url, queue.inventory.state_dir, tmp_path / "backup.zip"
    await asyncio.to_thread(backups.back_up, *where)
    await queue.admin.uncordon("a")
    since = await queue.submit(f"{NOTES_ITSELF}; {until('go')}; echo kept")
    await eventually(lambda: len(queue.lines("ran")) == 2)
    await queue.host("b", 2)
    await queue.inventory.stop()
    await asyncio.to_thread(backups.restore, *where, force=True)
    queue.use(await services.inventory())
    await queue.when(before, "running")
    found = await queue.when(f"was {since}", "running")
    assert found.id not in (before, since)
    queue.release("go")
    assert {state(job) for job in await queue.admin.wait_jobs([before, found.id])} == {"succeeded"}
    assert await queue.log(found.id) == "kept\n" and len(queue.lines("ran")) == 2


async def test_a_job_that_is_tied_to_a_host_fails_when_that_is_removed(queue):
    await queue.host("a")
    await queue.host("b")
    first = await queue.submit(until("go"), instance="b")
    tied = await queue.submit("true", instance="a", after=[first])
    await queue.admin.remove_instance("a")
    assert (await queue.ended(tied)).reason == "The host that it needs was removed from the fleet."


async def test_what_a_faulty_shim_reports_does_not_stop_the_queue(queue, services):
    await queue.host("a")
    odd = ["x" * 3000 + os.urandom(3000).hex(), "nul\0"]
    usage = Usage(
        executions=[
            Execution(id=text, owner=text, state=EXECUTION_STATE_RUNNING, start_time={"seconds": 1})
            for text in odd
        ],
        allocations=[
            Allocation(id=f"alloc-{len(text)}", owner=text, accelerator_ids=["gpu"]) for text in odd
        ],
    )
    info = InstanceInfo(capabilities=["jobs"])
    peer = await services.peer(
        "watch",
        info=WatchInstanceInfoResponse(info=info, usage=usage).SerializeToString(),
        listen=UnixAddress(services.folder / "odd.sock"),
    )
    await queue.inventory.add(peer.address, "odd")
    await queue.inventory.when("odd", lambda host: host.usage.executions)
    assert state(await queue.run("true")) == "succeeded"
    assert len(await queue.admin.list_jobs(all=True)) == 1
    await queue.admin.remove_instance("odd", force=True)
