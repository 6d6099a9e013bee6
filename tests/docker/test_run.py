import asyncio

import pytest

from gpufleet.common.v1 import project_pb2 as pb
from gpufleet.shim.v1.workload_service_pb2 import AllocateRequest, StreamLogsRequest
from tests.support.containers import collect, project, read_until, service
from tests.support.docker import private_engine
from tests.support.services import refused
from tests.support.waiting import eventually, patiently

pytestmark = [pytest.mark.xdist_group("docker"), pytest.mark.shim_only]


async def test_a_run_sees_its_gpus_and_gives_them_back(shim, engine):
    script = r"printf %s $NVIDIA_VISIBLE_DEVICES; printf '\377\0' >&2; exit 7"
    news = await shim.run(service(script=script, gpus=2))
    assert set(news.output().decode().split(",")) == news.gpus["job-app-1"] < set(await shim.gpu_ids())
    assert (len(news.gpus["job-app-1"]), news.output(stderr=True), news.exit_code) == (2, b"\xff\0", 7)
    assert (engine.names(), await shim.holders()) == ([], {})


async def test_no_claim_is_no_gpu_whatever_the_variables_say(shim, engine):
    engine.import_image("greedy:1", "ENV NVIDIA_VISIBLE_DEVICES=all", "ENV AMD_VISIBLE_DEVICES=all")
    script = "echo $NVIDIA_VISIBLE_DEVICES $AMD_VISIBLE_DEVICES $HABANA_VISIBLE_DEVICES"
    config = {"Env": ["HABANA_VISIBLE_DEVICES=all"], "Tty": True}
    news = await shim.run(service(script=script, image="greedy:1", config=config))
    assert news.output() == b"void void void\r\n"
    assert "sets HABANA_VISIBLE_DEVICES itself" in news.notes


async def test_a_retry_starts_no_second_container(shim, engine, tmp_path):
    script = "echo ran >>/data/runs; echo up; until [ -e /data/end ]; do sleep 0.02; done; exit 3"
    one = service(script=script, host={"Binds": [f"{tmp_path}:/data"]})
    first = shim.start_run(one, request_id="same")
    await read_until(first, b"up")
    first.cancel()
    second = shim.start_run(one, request_id="same")
    await read_until(second, b"up")
    async with refused("ALREADY_EXISTS", "gpufleet down job"):
        await shim.run(one, request_id="other")
    (tmp_path / "end").touch()
    assert (await second.read()).progress.exit_code == 3
    assert (await shim.run(one, request_id="same")).exit_code == 3
    assert (tmp_path / "runs").read_text() == "ran\n"
    assert (await shim.run(one, request_id="other")).output() == b"up\n"
    assert [(await shim.run(one)).output() for _ in range(2)] == [b"up\n"] * 2


async def test_a_run_goes_on_and_is_removed_without_its_caller(shim, engine):
    call = shim.start_run(
        service(script="echo up; head -c 30000000 /dev/zero", gpus=1, host={"LogConfig": {"Type": "none"}})
    )
    await read_until(call, b"up")
    call.cancel()
    await eventually(lambda: not engine.names())
    await shim.until_holders({})


async def test_removal_ends_an_attached_run(shim, engine):
    call = shim.start_run(service(script="printf 50%%; exec sleep 600", gpus=1))
    await read_until(call, b"50%")
    assert (await shim.remove("job")).actions == {"job-app-1": "remove"}
    assert (await call.read()).progress.exit_code == 137
    assert (engine.names(), await shim.holders()) == ([], {})


async def test_planned_gpus_are_taken_and_are_no_part_of_a_request(shim):
    ids = await shim.gpu_ids()
    first = await shim.run(service(gpus=1), detach=True, request_id="same", planned_accelerator_ids=[ids[2]])
    again = await shim.run(service(gpus=1), detach=True, request_id="same", planned_accelerator_ids=[ids[3]])
    assert (again.actions, first.gpus, again.gpus) == ({"job-app-1": "keep"}, *[{"job-app-1": {ids[2]}}] * 2)

    wanted = project(service(gpus=1, replicas=[1, 2]))
    made = await shim.apply(wanted, planned_accelerator_ids=ids[1:])
    assert made.gpus == {"demo-app-1": {ids[1]}, "demo-app-2": {ids[3]}}
    assert set((await shim.apply(wanted, planned_accelerator_ids=ids[:1])).actions.values()) == {"keep"}

    await shim.remove()
    request = AllocateRequest(allocation_id="a", gpu={"spec": "1"}, planned_accelerator_ids=ids[2:])
    assert (await shim.stub.Allocate(request)).allocation.accelerator_ids == [ids[3]]


async def test_concurrent_runs_never_share_a_gpu(shim, engine):
    calls = [collect(shim.start_run(service(gpus=1), f"job-{n}", detach=True)) for n in range(6)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    refusals = [each for each in results if isinstance(each, Exception)]
    assert [each.code().name for each in refusals] == ["RESOURCE_EXHAUSTED"] * 2
    assert all("job-" in each.details() for each in refusals)
    given = [engine.inspect(name)["HostConfig"]["DeviceRequests"][0]["DeviceIDs"] for name in engine.names()]
    assert sorted(given) == sorted([each] for each in await shim.gpu_ids())


@pytest.mark.parametrize(
    ("wrong", "code", "words"),
    [
        (service(gpus=5), "RESOURCE_EXHAUSTED", "4 idle of 4"),
        (service(gpus=["GPU-nope"]), "NOT_FOUND", "GPU-nope"),
        (service(gpus=1, image="absent:1", pull_policy=pb.PULL_POLICY_NEVER), "NOT_FOUND", "absent:1"),
        (
            service(gpus=1, image="127.0.0.1:1/absent"),
            "FAILED_PRECONDITION",
            "Cannot pull 127.0.0.1:1/absent",
        ),
        (service(gpus=1, config={"Cmd": ["nothing"]}), "FAILED_PRECONDITION", "job-app-1 cannot start"),
        (service(gpus=1, host={"Memory": 1}), "FAILED_PRECONDITION", "Minimum memory"),
        (service(image="../../info?"), "INVALID_ARGUMENT", "no image name"),
        (service(config={"Env": ["=secret"]}), "INVALID_ARGUMENT", "a variable has no name"),
        (service(config={"HostConfig": "text"}), "INVALID_ARGUMENT", "HostConfig has the wrong type"),
        (service(config={"Labels": {"gpufleet.shim": "x"}}), "INVALID_ARGUMENT", "gpufleet's to set"),
        (service(config={"Healthcheck": {"StartInterval": 10**9}}), "FAILED_PRECONDITION", "needs Docker 25"),
        (service(container_name="x"), "INVALID_ARGUMENT", "no container named 'x'. Use at least two"),
        (service(container_name="_x"), "INVALID_ARGUMENT", "no container named '_x'"),
        (service(host={"Binds": ["v:/data"]}), "INVALID_ARGUMENT", "no volume named 'v'"),
        (
            service(host={"Mounts": [{"Type": "volume", "Source": "_v", "Target": "/v"}]}),
            "INVALID_ARGUMENT",
            "no volume named '_v'",
        ),
        (service(replicas=[1, 2]), "INVALID_ARGUMENT", "one replica"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_input_leaves_nothing_behind(shim, engine, wrong, code, words):
    async with refused(code, words):
        await shim.run(wrong)
    assert (engine.names(), await shim.holders()) == ([], {})


async def test_a_missing_toolkit_is_found_before_anything_stops(start_shim, host):
    with private_engine(nvidia_hook=False) as engine:
        shim = await start_shim(host, engine.url)
        networks = [pb.EngineResource(name="demo_default")]
        async with refused("FAILED_PRECONDITION", "NVIDIA Container Toolkit"):
            await shim.apply(
                project(service(gpus=1, host={"NetworkMode": "demo_default"}), networks=networks)
            )
        assert (engine.names(), engine.networks(), await shim.holders()) == ([], [], {})
        async with refused("FAILED_PRECONDITION", "NVIDIA Container Toolkit"):
            await shim.apply(project(service(gpus=1)), validate_only=True)
        await shim.apply(project(service()))
        before = engine.inspect("demo-app-1")["State"]
        await shim.stop()
        shim = await start_shim(host, engine.url)
        async with refused("FAILED_PRECONDITION", "NVIDIA Container Toolkit"):
            await shim.apply(project(service(gpus=1)))
        assert (engine.names(), engine.inspect("demo-app-1")["State"]) == (["demo-app-1"], before)


async def test_logs(shim):
    talker = service(script="echo one; echo two; exec sleep 600", replicas=[1, 2])
    await shim.apply(project(talker, service("other", "echo three >&2")))
    following = shim.stub.StreamLogs(StreamLogsRequest(project="demo", follow=True))
    printed = {}
    async with patiently(lambda: printed):
        while sum(map(len, printed.values())) < 22:
            log = (await following.read()).log
            printed[log.container, log.stderr] = printed.get((log.container, log.stderr), b"") + log.data
    assert printed == {
        ("demo-app-1", False): b"one\ntwo\n",
        ("demo-app-2", False): b"one\ntwo\n",
        ("demo-other-1", True): b"three\n",
    }
    last = shim.stub.StreamLogs(StreamLogsRequest(project="demo", services=["app"], tail=1))
    assert [each.log.data async for each in last] == [b"two\n", b"two\n"]
    await shim.remove()
    assert (await following.code()).name == "OK"
    async with refused("NOT_FOUND", "demo"):
        await shim.stub.StreamLogs(StreamLogsRequest(project="demo")).read()


@pytest.mark.parametrize("is_removed", [True, False], ids=["down", "exit"])
async def test_a_stalled_reader_does_not_keep_the_gpu(shim, engine, tmp_path, is_removed):
    flood = "while head -c 65536 /dev/zero; do echo >>/data/written; done"
    script = f"({flood}) & until [ -e /data/end ]; do sleep 0.05; done; exit 3"
    settings = {"Binds": [f"{tmp_path}:/data"], "LogConfig": {"Type": "none"}}
    written = tmp_path / "written"
    written.touch()
    call = shim.start_run(service(script=script, gpus=1, host=settings))
    news = await read_until(call, b"\0")

    async def is_held_up():
        before = written.stat().st_size
        await asyncio.sleep(0.5)
        return written.stat().st_size == before

    await eventually(is_held_up)
    if is_removed:
        async with patiently(lambda: "the removal waits for the reader"):
            await shim.remove("job")
    else:
        (tmp_path / "end").touch()
    await shim.until_holders({})
    while news.exit_code is None:
        news.append((await call.read()).progress)
    assert (news.exit_code, engine.names()) == (137 if is_removed else 3, [])
    assert len(news.output()) >= 65536 * written.stat().st_size


async def test_logs_send_many_lines_in_a_message(shim):
    await shim.run(service(script="seq 100000"), detach=True)
    expected = b"".join(b"%d\n" % number for number in range(1, 100_001))
    for follow in (True, False):
        call = shim.stub.StreamLogs(StreamLogsRequest(project="job", follow=follow))
        messages = [reply.log.data async for reply in call]
        assert b"".join(messages) == expected
        assert len(messages) < 10_000
