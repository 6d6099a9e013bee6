"""Jobs in containers, and attached runs, on a real engine."""

import asyncio
from dataclasses import replace

import pytest

from gpufleet.common.v1 import project_pb2 as pb
from gpufleet_shim.runtimes.docker import inspecting
from tests.support.containers import collect, project, read_until, service
from tests.support.docker import BUSYBOX, KIND
from tests.support.executions import ENDED, GREEDY, READY, RUNNING, STARTING, container, outcome, until_file
from tests.support.services import refused
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("docker"), pytest.mark.shim_only]

ALICE = {"user": {"name": "alice"}}
POLITE = "trap 'echo bye; sleep 0.3; exit 5' TERM; echo up; while :; do sleep 0.05; done"


@pytest.fixture
async def host(start_host, engine):
    return await start_host(docker_host=engine.url, processes=False)


@pytest.fixture
def data(tmp_path):
    """The settings that mount the test's folder at /data."""
    return {"host": {"Binds": [f"{tmp_path}:/data"]}}


async def test_a_job_gets_its_gpus_limits_and_variables(host, engine, data, tmp_path):
    script = r"echo $NVIDIA_VISIBLE_DEVICES $A $B $MASTER_PORT; printf '\377' >&2; "
    script += f"{until_file('/data/end')}; exit 3"
    settings = data | {"config": {"Env": ["A=mine", "B=kept"]}, "gpus": "all", "container_name": "ignored"}
    spec = container(script, settings, cpus=0.5, memory_mib=64, grace={"seconds": 7})
    await host.start("job-1", spec, [2], variables={"A": "set"})
    running = await host.until("job-1", RUNNING)
    assert (running.image, await host.holders()) == (BUSYBOX, {host.gpus[2]: ["job@1"]})
    made = engine.inspect("job-1")
    limits = [made["HostConfig"][name] for name in ("NanoCpus", "Memory", "MemorySwap", "Init")]
    assert (limits, made["Config"]["StopTimeout"]) == ([5 * 10**8, 2**26, 2**26, True], 7)
    assert made["HostConfig"]["LogConfig"]["Config"]["max-size"]
    async with refused("ALREADY_EXISTS", "job@1"):
        await host.apply(project(service(gpus=1), name="job-1"))

    (tmp_path / "end").touch()
    assert outcome(await host.until("job-1", ENDED)) == ("exited", 3)
    assert (engine.names(), await host.holders()) == (["job-1.ended"], {})
    assert not (await host.facts()).usage.containers
    assert await host.log("job-1") == f"{host.gpus[2]} set kept {running.master_port}\n".encode()
    assert await host.log("job-1", stderr=True) == b"\xff"


async def test_many_at_once(host, engine):
    names = [f"job-{number}" for number in range(6)]
    ended = await asyncio.gather(
        *(host.finish(name, container(f"echo {name}"), [gpu][: gpu < 4]) for gpu, name in enumerate(names))
    )
    assert list(map(outcome, ended)) == [("exited", 0)] * 6
    assert [await host.log(name) for name in names] == [f"{name}\n".encode() for name in names]
    assert engine.names() == []


@pytest.mark.parametrize(
    ("settings", "fields", "expected", "words"),
    [
        ({"config": {"Cmd": ["secret"]}}, {}, ("exited", 127), ""),
        ({"config": {"Cmd": ["secret"]}, "host": {"Init": False}}, {}, ("exited", 127), "cannot be found"),
        ({"config": {"Cmd": ["/tmp"]}, "host": {"Init": False}}, {}, ("exited", 126), "cannot be run"),
        ({"image": "absent:1", "pull_policy": pb.PULL_POLICY_NEVER}, {}, ("refused", None), "absent:1"),
        ({"image": "127.0.0.1:1/absent"}, {"prepare_only": True}, ("host_failed", None), "Cannot pull"),
        ({"host": {"Privileged": True}}, {"requester": ALICE}, ("refused", None), "may not have"),
        ({"host": {"RestartPolicy": {"Name": "always"}}}, {}, ("refused", None), "restart policy"),
        ({"config": {"Env": ["NVIDIA_REQUIRE_CUDA=cuda>=99.0"]}}, {}, ("refused", None), "cannot run here"),
        ({"config": {"User": "nobody-at-all"}}, {}, ("refused", None), "cannot start"),
        ({}, {"variables": {"": "secret"}}, ("refused", None), "a variable has no name"),
    ],
)
async def test_what_cannot_run_leaves_nothing(host, engine, settings, fields, expected, words, monkeypatch):
    monkeypatch.setattr("gpufleet_shim.jobs.containers.PULL_PATIENCE_SECONDS", 0)
    ended = await host.finish("job-1", container("secret", settings), [0], **fields)
    assert (outcome(ended), words in ended.message, "secret" in ended.message) == (expected, True, False)
    assert ended.HasField("start_time") == (expected[0] == "exited")
    assert (engine.names(), await host.holders()) == ([], {})


@pytest.mark.parametrize("is_told_late", [False, True])
async def test_a_job_is_killed_at_its_memory_limit_unless_it_may_exceed(
    host, engine, data, tmp_path, monkeypatch, is_told_late
):
    if not engine.api("GET", "/info")["MemoryLimit"]:
        pytest.skip("This kernel limits no memory.")
    if is_told_late and KIND == "podman":
        pytest.skip("Podman learns of the kill with the exit, and has no event for it.")
    if is_told_late:
        truly = inspecting.managed_container
        monkeypatch.setattr(
            inspecting, "managed_container", lambda *given: replace(truly(*given), is_oom_killed=False)
        )
    # Docker looks out for the kill only once the container runs.
    greedy = f"{until_file('/data/go')}; {GREEDY}"
    await host.start("job-1", container(greedy, data, memory_mib=16))
    await host.until("job-1", RUNNING)
    (tmp_path / "go").touch()
    assert outcome(await host.until("job-1", ENDED)) == ("out_of_memory", 137)
    spared = await host.finish("job-2", container(greedy, data, memory_mib=16, may_exceed=True))
    assert outcome(spared) == ("exited", 0)


@pytest.mark.parametrize(("memory_mib", "is_suspected"), [(64, True), (0, False)])
async def test_another_kill_is_not_called_out_of_memory(host, memory_mib, is_suspected):
    ended = await host.finish("job-1", container("kill -9 $$", memory_mib=memory_mib))
    assert outcome(ended) == ("exited", 137)
    assert ("may have been killed at its memory limit" in ended.message) == is_suspected


async def test_a_stop_a_removal_and_a_time_limit(host, engine):
    await host.start("job-1", container(POLITE), [0])
    await host.start("job-2", container(POLITE, {"host": {"NetworkMode": "none"}}), [1], requester=ALICE)
    await host.start("job-3", container("exec sleep 600", time_limit={"nanos": 10**8}), [2])
    await host.start("job-4", container(POLITE), [3], prepare_only=True)
    await host.until("job-4", READY)
    for name in ("job-1", "job-2"):
        await host.until_printed(name, b"up")
    for name in ("job-2", "job-4"):
        async with refused("PERMISSION_DENIED", "belongs to"):
            await host.remove(name, requester={"user": {"name": "bob"}})
    await host.stop("job-1")
    assert (await host.remove("job-2", requester=ALICE)).actions == {"job-2": "remove"}
    await host.remove("job-4")
    assert outcome((await host.reported())["job-4"]) == ("stopped", None)
    for name in ("job-1", "job-2"):
        assert (outcome(await host.until(name, ENDED)), await host.log(name)) == (
            ("stopped", 5),
            b"up\nbye\n",
        )
    assert outcome(await host.until("job-3", ENDED)) == ("timed_out", 143)
    assert (engine.names(), await host.holders()) == ([], {})


async def test_a_pull_holds_the_gpus_and_can_be_stopped(host, monkeypatch):
    monkeypatch.setattr("gpufleet_shim.runtimes.docker.pulling.pull", lambda *_: asyncio.Event().wait())
    for gpu in range(2):
        await host.start(f"job-{gpu}", container("true", {"image": "huge:1"}), [gpu], prepare_only=not gpu)
    await host.until_facts(lambda facts: all("pulling" in one.message for one in facts.usage.executions))
    assert len(await host.holders()) == 2
    await host.stop("job-0")
    assert outcome(await host.until("job-0", ENDED)) == ("stopped", None)
    await host.until("job-1", STARTING)
    await host.restart()
    assert outcome(await host.until("job-1", ENDED)) == ("busy", None)


async def test_docker_goes_down(host, engine):
    await host.start("job-1", container(POLITE), [0])
    await host.until_printed("job-1", b"up")
    await asyncio.to_thread(engine.stop)
    try:
        assert outcome(await host.finish("job-2", container("true"), [1])) == ("busy", None)
        await host.until("job-1", RUNNING)
    finally:
        await asyncio.to_thread(engine.start)
    lost = await host.until("job-1", ENDED)
    assert (outcome(lost), lost.message) == (("host_failed", None), "Docker stopped while it ran.")
    assert (await host.log("job-1"), engine.names()) == (b"up\n", [])


async def test_a_run_is_an_execution_that_has_ended_when_its_status_is_sent(host, engine):
    one = service(script="echo out; echo err >&2; exit 7", gpus=1)
    for name, gpu in zip(("run-1", "run-2"), host.gpus, strict=False):
        news = await host.run(one, "mine", execution_id=name, request_id=name, planned_accelerator_ids=[gpu])
        usage = (await host.facts()).usage
        ended = usage.executions[-1]
        assert (news.exit_code, news.output(), outcome(ended)) == (7, b"out\n", ("exited", 7))
        assert (ended.id, ended.job_id, ended.name, ended.owner, ended.image) == (
            name,
            "",
            "mine",
            "ana",
            BUSYBOX,
        )
        assert set(ended.accelerator_ids) == news.gpus["mine-app-1"]
        assert (engine.names(), list(usage.containers), await host.holders()) == ([], [], {})
    await host.acknowledge("run-1", "run-2")
    assert (await host.log("run-1"), await host.log("run-1", stderr=True)) == (b"out\n", b"err\n")
    again = await host.run(one, "mine", execution_id="run-1")
    assert (again.exit_code, again.output()) == (7, b"")

    async with refused("FAILED_PRECONDITION", "cannot start"):
        await host.run(service(gpus=1, config={"Cmd": ["nothing"]}), execution_id="run-3")
    async with refused("INVALID_ARGUMENT", "no id for an execution"):
        await host.run(one, execution_id="../x")
    await host.run(one)
    assert (await host.reported(), engine.names(), await host.holders()) == ({}, [], {})


@pytest.mark.parametrize("how", ["removal", "stop", "longest hold"])
async def test_a_run_that_is_stopped_keeps_its_output(host, engine, how):
    longest = {"max_time": {"seconds": 3 if how == "longest hold" else 3600}}
    call = host.start_run(
        service(script=POLITE, gpus=1, config={"StopTimeout": 60}, host={"NetworkMode": "none"}),
        execution_id="run-1",
        requester={"user": ALICE["user"] | longest},
        planned_accelerator_ids=host.gpus[:1],
    )
    if how != "longest hold":
        await read_until(call, b"up")
        running = await host.until("run-1", RUNNING)
        assert (running.user, running.HasField("expire_time")) == ("alice", True)
        assert await host.holders() == {host.gpus[0]: ["job"]}
        await (host.stop("run-1") if how == "stop" else host.remove("job"))
        while not (await call.read()).progress.HasField("exit_code"):
            pass
        assert outcome((await host.reported())["run-1"]) == ("stopped", 5)
        assert await host.log("run-1") == b"up\nbye\n"
    else:
        await collect(call)
        assert outcome((await host.reported())["run-1"])[0] == "timed_out"
    assert (engine.names(), await host.holders()) == ([], {})


async def test_a_run_outlives_its_caller_and_a_retry_finds_it(host, engine, data, tmp_path):
    one = service(script=f"echo up; {until_file('/data/end')}; echo done; exit 3", gpus=1, **data)
    first = host.start_run(one, execution_id="run-1", request_id="same")
    await read_until(first, b"up")
    first.cancel()
    await host.until("run-1", RUNNING)
    await host.restart()
    second = host.start_run(one, execution_id="run-1", request_id="same")
    await read_until(second, b"up")
    (tmp_path / "end").touch()
    while not (news := (await second.read()).progress).HasField("exit_code"):
        pass
    assert (news.exit_code, outcome((await host.reported())["run-1"])) == (3, ("exited", 3))
    assert (await host.log("run-1"), engine.names()) == (b"up\ndone\n", [])


async def test_a_deploy_that_replaces_a_run_keeps_the_hold(host, engine):
    call = host.start_run(service(script=POLITE, gpus=1), "demo", execution_id="run-1")
    await read_until(call, b"up")
    [gpus] = (await host.apply(project(service(gpus=1)))).gpus.values()
    await host.until("run-1", ENDED)
    await eventually(lambda: engine.names() == ["demo-app-1"])
    assert await host.holders() == {gpus.pop(): ["demo"]}
    # The holder has the run's name, which the check of the reports would take for the run.
    await host.acknowledge("run-1")
    await host.down()
    host.reports.clear()
