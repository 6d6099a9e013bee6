"""What is refused when it is submitted, and in which words."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet import errors
from gpufleet.common.v1.job_pb2 import JobSpec, Process
from gpufleet.common.v1.project_pb2 import Project
from gpufleet_inventory.jobs import arrays
from gpufleet_inventory.projects import validation
from gpufleet_inventory.scheduling import job_ids
from gpufleet_inventory.scheduling.job_ids import JobId
from tests.support.planning import service


@pytest.mark.parametrize(
    ("text", "indexes", "cap"),
    [("3", [3], 0), ("1-3%2", [1, 2, 3], 2), ("0-15:4", [0, 4, 8, 12], 0), ("7, 1-2,2", [1, 2, 7], 0)],
)
def test_an_array_is_read_as_slurm_reads_it(text, indexes, cap):
    assert arrays.parse(text) == (indexes, cap)


@pytest.mark.parametrize(
    "text",
    [
        "a",
        "-1",
        "5-1",
        "1-5:0",
        "1,",
        "%2",
        "1-5%0",
        "1-5%",
        "1-5%2%2",
        "1..5",
        "0-10000",
        "1-999999999",
        "٣",
    ],
)
def test_a_malformed_array_is_named(text):
    with pytest.raises(errors.InvalidArgumentError, match=f"In the array '{text}', "):
        arrays.parse(text)


@given(st.text("0123456789-,:% x", max_size=16))
def test_any_array_is_read_or_refused(text):
    try:
        indexes, _ = arrays.parse(text)
    except errors.InvalidArgumentError:
        return
    assert 0 < len(indexes) <= arrays.MAX_ARRAY_JOBS
    assert arrays.parse(",".join(map(str, indexes))).indexes == indexes == sorted(set(indexes))


@given(st.integers(1, 10**14), st.none() | st.integers(0, 10**9 - 1))
def test_a_jobs_id_is_read_back_and_is_no_projects_name(number, index):
    text = str(JobId(number, index))
    assert job_ids.parse(text) == job_ids.parse(text.removeprefix("job@")) == (number, index)
    with pytest.raises(errors.InvalidArgumentError):
        validation.check_name(text)


def container(**config):
    return JobSpec(container=Project(services=[service("any", config=config)]))


async def test_a_wrong_spec_is_refused_and_nothing_is_stored(queue):
    await queue.host("a")
    spec = queue.spec
    wrong = {
        "needs a command": [JobSpec(), JobSpec(process=Process(directory="/"))],
        "absolute path of its folder": [spec("true", directory="here")],
        "null character": [spec("tr\0ue"), spec("true", environment={"A": "\0"})],
        "has no name": [spec("true", environment={"": "1"}), spec("true", environment={"A=B": "1"})],
        "at most 512 KiB": [spec("true", environment={"A": "x" * 2**19})],
        "time limit": [spec("true", seconds=0), spec("true", seconds=-1), spec("true", None, seconds=1e10)],
        "grace period": [spec("true", grace=-1), spec("true", grace=601)],
        "CPUs": [spec("true", cpus=cpus) for cpus in (-1, 0.001, math.nan, math.inf)],
        "memory": [spec("true", memory_mib=1)],
        "retries": [spec("true", retries=101)],
        "priority": [spec("true", priority=-1001)],
        "256 nodes": [spec("true", nodes=257)],
        "cannot name its host": [spec("true", nodes=2, instance="a")],
        "name": [spec("true", name="two\nlines"), spec("true", name="job@3")],
        "GPU spec": [spec("true", "H100::2")],
        "In the array": [spec("true", array="2-1")],
        "restart policy": [container(RestartPolicy={"Name": "always"})],
        "one service": [JobSpec(container=Project(name="empty"))],
    }
    for words, specs in wrong.items():
        for asked in specs:
            with pytest.raises(errors.InvalidArgumentError, match=words):
                await queue.admin.submit_job(asked)
    for after, words in (
        ("job@1", "could make a cycle"),
        ("job@x", "There is no job 'job@x'"),
        ("", "no job"),
    ):
        with pytest.raises(errors.NotFoundError, match=words):
            await queue.submit("true", after=[after])
    assert await queue.admin.submit_job(spec("true"), validate_only=True) == []
    assert await queue.admin.list_jobs(all=True) == []


async def test_what_could_never_run_is_refused_with_the_closest_hosts(queue):
    with pytest.raises(errors.FailedPreconditionError, match="The fleet has no such host"):
        await queue.submit("true")
    await queue.host("a", 2, cpus=8)
    await queue.host("closed", 4, processes=False)
    await queue.stop("a")
    cases = [
        ({"gpu": "3"}, "needs 3 GPUs. The closest: closed runs no plain processes.* a has H100:80GB:2."),
        ({"gpu": "MI300X"}, "needs the GPUs MI300X. The closest: a has H100:80GB:2."),
        ({"cpus": 9}, "needs 1 GPU and 9 CPUs.* a has 8 CPUs."),
        ({"memory_mib": 2**20}, "1024GB of memory.* a has [0-9.]+GB of memory."),
        ({"nodes": 2}, "needs 2 hosts with like GPUs, and only 1 could run it"),
        ({"instance": "closed"}, "closed runs no plain processes"),
        ({"fleet": "other"}, "The fleet 'other' has no such host"),
    ]
    for fields, words in cases:
        with pytest.raises(errors.FailedPreconditionError, match=words):
            await queue.submit("true", **fields)
    of_another_kind = queue.spec("true", "MI300X")
    of_another_kind.gpu.accelerator_ids.append("0")
    with pytest.raises(errors.FailedPreconditionError, match="is of another kind"):
        await queue.admin.submit_job(of_another_kind)
    job = await queue.admin.get_job(await queue.submit("true", "2"))
    assert job.reason == "It waits for a host that can take it. a is not online."
    await queue.inventory.add(f"unix:{queue.folder}/none.sock", "new")
    with pytest.raises(errors.FailedPreconditionError, match="new has never answered"):
        await queue.submit("true", instance="new")


async def test_too_many_waiting_jobs_are_refused(queue, monkeypatch):
    monkeypatch.setattr("gpufleet_inventory.jobs.submitting.MAX_JOBS", 5)
    monkeypatch.setattr("gpufleet_inventory.jobs.submitting.MAX_JOBS_A_USER", 3)
    await queue.host("a")
    await queue.admin.cordon("a")
    alice = await queue.user("alice")
    array = await queue.submit("true", by=alice, array="1-3")
    with pytest.raises(
        errors.ResourceExhaustedError, match="alice has 3 jobs that wait or run, and may have 3"
    ):
        await queue.submit("true", by=alice)
    with pytest.raises(errors.ResourceExhaustedError, match="The fleet has 3 jobs"):
        await queue.submit("true", array="1-3")
    await alice.cancel_jobs([array])
    await queue.submit("true", array="1-5")
