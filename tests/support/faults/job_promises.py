"""What must hold of the jobs, by their own evidence, during the faults and once they have passed."""

import collections
import re

from google.protobuf.json_format import ParseDict

from gpufleet.common.v1.job_pb2 import JOB_STATE_CANCELLED, JOB_STATE_FAILED, JOB_STATE_SUCCEEDED
from gpufleet.inventory.v1 import job_service_pb2 as api
from gpufleet.inventory.v1.job_service_pb2_grpc import JobServiceStub
from tests.support.faults.submitting import FOR_EVER


def check_nothing_twice(evidence):
    marks = evidence.marks()
    assert not [mark for mark in marks if mark.kind == "clash"], "a job was given a GPU that was held"
    starts = collections.Counter(mark[1:4] for mark in marks if mark.kind == "start")
    assert not [start for start, count in starts.items() if count > 1], "a job has run twice"


async def agreed_and_ended(fleet):
    """Returns the jobs by id."""
    page = (await fleet.http.get("/v1/jobs?all=true&page_size=1000")).raise_for_status().json()
    jobs = ParseDict(page, api.ListJobsResponse()).jobs
    unended = [f"{job.id} {job.instances} {job.reason}" for job in jobs if not job.HasField("end_time")]
    assert not unended, "\n".join(["These have not ended:", *unended])
    for replica, channel in zip(fleet.replicas, fleet.channels, strict=True):
        request = api.ListJobsRequest(all=True, page_size=1000)
        listed = await JobServiceStub(channel).ListJobs(request, metadata=fleet.admin, timeout=5)
        assert listed.jobs == jobs, f"{replica} has other jobs"
    return {job.id: job for job in jobs}


async def check_each_ran_once(fleet, load, jobs):
    submitted, marks = load.submitters.submitted, fleet.evidence.marks()
    check_nothing_twice(fleet.evidence)
    assert sorted(jobs) == sorted(id_ for one in submitted for id_ in one.ids), "not the acknowledged jobs"
    assert {mark.job_id for mark in marks} <= jobs.keys()
    members = {one.id: one.ids for one in submitted}
    for one in submitted:
        awaited = [jobs[id_] for after in one.spec.after for id_ in members[after]]
        _check_order(one, {job.id for job in awaited}, marks)
        for job in map(jobs.get, one.ids):
            own = [mark for mark in marks if mark.job_id == job.id]
            try:
                _check_outcome(one, job, own, all(other.state == JOB_STATE_SUCCEEDED for other in awaited))
                await _check_log(fleet, job, own)
            except AssertionError as error:
                job.ClearField("command")
                raise AssertionError(f"{error}\n{job}{own}") from error
    print(dict(collections.Counter(job.reason_code or "succeeded" for job in jobs.values())))


def _check_order(submitted, awaited_ids, marks):
    running, cap = set(), int(submitted.spec.array.partition("%")[2] or 1)
    for place, mark in enumerate(marks):
        if mark.job_id in submitted.ids and mark.kind == "start":
            running.add((mark.job_id, mark.attempt))
            assert len(running) <= cap, f"too many at once: {running}"
            early = [later for later in marks[place:] if later.job_id in awaited_ids]
            assert not early, f"{mark} came before {early}"
        elif mark.job_id in submitted.ids:
            running.discard((mark.job_id, mark.attempt))


def _check_outcome(submitted, job, marks, may_run):
    starts, ends = ([mark for mark in marks if mark.kind == kind] for kind in ("start", "end"))
    statuses = submitted.statuses
    due = [(attempt + 1, rank) for attempt in range(len(statuses)) for rank in range(job.nodes)]
    if not may_run:
        assert (job.state, marks) == (JOB_STATE_CANCELLED, [])
        assert submitted.is_cancelled or job.reason_code == "dependency_failed"
    elif job.state == JOB_STATE_CANCELLED:
        assert (submitted.is_cancelled, job.reason_code) == (True, "cancelled")
        assert {mark[2:4] for mark in starts} <= set(due)
        assert bool(starts) <= job.attempt_count <= 1
    elif job.nodes > 1 and job.reason_code == "refused":
        # Both hosts had said that they were ready, and then only one could start it.
        assert re.search("is full|No space|File too large|The shim restarted", job.reason)
        assert (job.state, job.attempt_count, len(starts) < job.nodes) == (JOB_STATE_FAILED, 1, True)
    else:
        assert submitted.stay != FOR_EVER
        state = JOB_STATE_FAILED if statuses[-1] else JOB_STATE_SUCCEEDED
        assert (job.state, job.HasField("exit_code"), job.exit_code) == (state, True, statuses[-1])
        assert sorted(mark[2:4] for mark in starts) == sorted(mark[2:4] for mark in ends) == due
        assert job.attempt_count == len(statuses)
        gpus = [gpu for mark in sorted(starts) if mark.attempt == job.attempt_count for gpu in mark.gpus]
        assert sorted(gpus) == sorted(job.accelerator_ids)
        assert len(gpus) == int(submitted.spec.gpu.spec or 0) * job.nodes == len(set(gpus))


async def _check_log(fleet, job, marks):
    stub = JobServiceStub(fleet.channels[len(marks) % len(fleet.channels)])
    replies = stub.StreamJobLogs(api.StreamJobLogsRequest(id=job.id), metadata=fleet.admin, timeout=60)
    pieces = [reply.log async for reply in replies if reply.HasField("log")]
    printed = [
        (stderr, line)
        for stderr in (False, True)
        for line in b"".join(piece.data for piece in pieces if piece.stderr == stderr).decode().splitlines()
    ]
    due = [
        (stderr, f"{job.id} {mark.attempt} {mark.rank} {word}")
        for stderr, kind, word in ((False, "start", "begins"), (True, "end", "ends"))
        for mark in sorted(marks)
        if mark.kind == kind
    ]
    # One that was stopped may not have come to print, and a full disk drops what a job does print.
    if job.reason_code in ("cancelled", "refused") or "output is lost" in job.reason:
        assert all(line in due for line in printed if line[1].endswith("begins"))
    else:
        assert printed == due
