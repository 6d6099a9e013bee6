"""What keeps a container job from starting: whether it waits, loses an attempt or is refused."""

import asyncio

import pytest

from gpufleet.common.v1.job_pb2 import JobSpec
from gpufleet.common.v1.project_pb2 import EngineResource
from gpufleet_rpc.errors import GpufleetError
from gpufleet_shim.jobs import containers
from tests.support.containers import project, service
from tests.support.executions import container, outcome, until_file
from tests.support.jobs import Queue, state
from tests.support.services import online
from tests.support.users import add_user
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("docker")

# The engine has a network namespace of its own, in which these are free.
PORT, REGISTRY = 38755, 38756
ABSENT = "127.0.0.1:1/absent"


@pytest.fixture
async def host(start_host, engine):
    return await start_host(docker_host=engine.url, processes=False)


@pytest.fixture
def queue_on(services, inventory, start_host, tmp_path):
    """Gives a queue whose only host is a shim with these settings."""

    async def start(**settings):
        host = await start_host(processes=False, **settings)
        await inventory.add(f"unix:{host.state_dir}/shim.sock", "gpu-1")
        await inventory.when("gpu-1", online)
        return Queue(services, inventory, tmp_path)

    return start


def publishing(script, folder, **fields):
    settings = {"PortBindings": {"80/tcp": [{"HostPort": str(PORT)}]}, "Binds": [f"{folder}:/data"]}
    one = service(
        script=script, host=settings | {"NetworkMode": "own"}, config={"ExposedPorts": {"80/tcp": {}}}
    )
    return JobSpec(container=project(one, networks=[EngineResource(name="own", external=True)]), **fields)


@pytest.fixture
def network(engine):
    engine.api("POST", "/networks/create", {"Name": "own"})


async def test_an_array_takes_turns_at_a_port(queue_on, engine, network, tmp_path):
    queue = await queue_on(docker_host=engine.url)
    first, *_ = await queue.admin.submit_job(publishing(until_file("/data/end"), tmp_path, array="1-2"))

    async def waits():
        jobs = [await queue.admin.get_job(f"{first.array_id}.{index}") for index in (1, 2)]
        assert "failed" not in map(state, jobs), jobs
        return any(f"The port {PORT} is in use." in job.reason for job in jobs)

    await eventually(waits)
    queue.release("end")
    jobs = await queue.admin.wait_jobs([first.array_id])
    assert list(map(state, jobs)) == ["succeeded"] * 2


async def test_a_job_that_waits_for_a_port_holds_back_no_other(queue_on, engine, network, tmp_path):
    queue, everything = await queue_on(docker_host=engine.url), {"spec": "4"}
    [holder] = await queue.admin.submit_job(publishing(until_file("/data/end"), tmp_path))
    await queue.when(holder.id, "running")
    [waiting] = await queue.admin.submit_job(publishing("true", tmp_path, gpu=everything))
    [other] = await queue.admin.submit_job(container("true", gpu=everything))
    await queue.when(other.id, "succeeded")
    assert state(await queue.admin.get_job(waiting.id)) == "pending"
    queue.release("end")
    await queue.when(waiting.id, "succeeded")


async def test_a_refusal_at_submission_speaks_of_the_job(queue_on, inventory):
    await queue_on()
    user = await add_user(inventory, "al")
    with pytest.raises(GpufleetError, match="In this job, a user may not have"):
        await user.submit_job(container("true", {"host": {"Privileged": True}}))


async def test_a_port_that_a_program_of_the_host_has(host, network, tmp_path):
    await host.start("job-1", container(f"httpd -p {PORT} && echo up; exec sleep 600"))
    await host.until_printed("job-1", b"up")
    ended = await host.finish("job-2", publishing("true", tmp_path))
    assert (outcome(ended), ended.message) == (("busy", None), f"The port {PORT} is in use.")


async def test_a_registry_out_of_reach_costs_each_job_its_own_attempts(queue_on, engine, monkeypatch):
    monkeypatch.setattr(containers, "PULL_PATIENCE_SECONDS", 0)
    queue = await queue_on(docker_host=engine.url)
    first, _ = await queue.admin.submit_job(container("true", {"image": ABSENT}, array="1-2%1", retries=1))
    for job in await queue.admin.wait_jobs([first.array_id]):
        assert (state(job), job.reason_code, job.attempt_count) == ("failed", "host_failed", 2)
        assert f"Cannot pull {ABSENT}, as its registry is out of reach" in job.reason


async def test_a_pull_is_tried_again(host, engine, monkeypatch):
    pull, image = containers.pulling.pull, "127.0.0.1:1/late:1"
    monkeypatch.setattr(containers, "PULL_PATIENCE_SECONDS", 600)

    async def fail_once(*arguments):
        try:
            return await pull(*arguments)
        finally:
            await asyncio.to_thread(engine.import_image, image)

    monkeypatch.setattr(containers.pulling, "pull", fail_once)
    assert outcome(await host.finish("job-1", container("true", {"image": image}))) == ("exited", 0)


@pytest.mark.parametrize(
    ("status", "ending"),
    [
        ("404 Not Found", "refused"),
        ("403 Forbidden", "refused"),
        ("429 Too Many Requests", "host_failed"),
        ("503 Service Unavailable", "host_failed"),
    ],
)
async def test_what_a_registry_answers(host, monkeypatch, status, ending):
    monkeypatch.setattr(containers, "PULL_PATIENCE_SECONDS", 0)
    answer = rf"printf 'HTTP/1.0 {status}\r\nContent-Length: 2\r\n\r\nno'"
    script = f"""
        ip link set lo up
        nc -ll -p {REGISTRY} -e sh -c "head -c 1 >/dev/null; {answer}; cat >/dev/null" &
        until netstat -ltn | grep -q :{REGISTRY}; do sleep 0.01; done; echo up; wait
    """
    await host.start("job-1", container(script, {"host": {"CapAdd": ["NET_ADMIN"]}}))
    await host.until_printed("job-1", b"up")
    ended = await host.finish("job-2", container("true", {"image": f"127.0.0.1:{REGISTRY}/timeout:503"}))
    assert (outcome(ended), "Cannot pull" in ended.message) == ((ending, None), True)


@pytest.mark.parametrize(
    ("settings", "fields", "opening"),
    [
        ({"config": {"User": "nobody-at-all"}}, {}, "This job cannot start. Docker says"),
        (
            {"host": {"Privileged": True}},
            {"requester": {"user": {"name": "al"}}},
            "In this job, a user may not",
        ),
        ({"config": {"Labels": ["a"]}}, {}, "Labels has the wrong type"),
        ({"host": {"NetworkMode": "service:db"}}, {}, "This job depends on"),
    ],
)
async def test_a_refusal_speaks_of_the_job(host, settings, fields, opening):
    ended = await host.finish("job-1", container("true", settings), **fields)
    assert ended.message.startswith(opening)
    assert "job-1" not in ended.message


@pytest.mark.parametrize("is_real", [True, False])
async def test_a_fleet_without_docker_fails_the_job(queue_on, tree, tmp_path, monkeypatch, is_real):
    next(tree.root.rglob("bin/docker")).unlink()
    usual = f"unix://{tmp_path}/docker.sock"
    monkeypatch.setattr("gpufleet_shim.runtimes.docker.host._USUAL_SOCKET", usual)
    queue = await queue_on(docker_host=usual if is_real else None)
    [job] = await queue.admin.submit_job(container("true"))
    job = await queue.when(job.id, "failed")
    assert job.reason_code == "refused"
    assert ("Docker is not installed" if is_real else "runs no containers") in job.reason
