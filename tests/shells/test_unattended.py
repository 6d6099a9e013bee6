from gpufleet.common.v1.job_pb2 import JOB_STATE_CANCELLED
from tests.support.jobs import queue  # noqa: F401
from tests.support.waiting import eventually


async def test_a_job_that_nobody_attaches_to_gives_its_gpus_back(queue, monkeypatch):  # noqa: F811
    monkeypatch.setattr("gpufleet_shim.jobs.consoles.ATTACH_SECONDS", 0.2)
    await queue.host("gpu-1")
    job = await queue.run("yes", tty=True, stdin_open=True)
    assert (job.state, "nobody attached" in job.reason) == (JOB_STATE_CANCELLED, True)
    await eventually(queue.is_idle)
