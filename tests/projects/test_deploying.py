"""The ProjectService, between a client and real shims."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from gpufleet import errors
from gpufleet.inventory.v1.project_service_pb2 import DeployProjectRequest
from gpufleet.inventory.v1.project_service_pb2_grpc import ProjectServiceStub
from gpufleet_inventory.hosts.shim_client import ShimClient
from tests.support.projects import actions, compose
from tests.support.services import info_of, refused, unknown_field
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("fleet-engines")


async def test_a_change_updates_or_recreates_and_no_change_does_nothing(fleet):
    await fleet.host("a")

    async def deployed(keys):
        replies = await fleet.deploy(compose(x=keys))
        [container] = (await fleet.containers()).values()
        assert container.id == fleet.engines["a"].inspect("app-x-1")["Id"]
        return actions(replies), container

    did, first = await deployed("x-gpu: '1', cpus: 0.5")
    assert did == ["create app-x-1 on a"]
    assert await deployed("x-gpu: '1', cpus: 0.5") == (["keep app-x-1 on a"], first)
    assert await deployed("x-gpu: '1', cpus: 1") == (["update app-x-1 on a"], first)
    assert fleet.engines["a"].inspect(first.id)["HostConfig"]["NanoCpus"] == 10**9
    did, second = await deployed("x-gpu: '2', cpus: 1")
    assert (did, second.id != first.id) == (["recreate app-x-1 on a"], True)
    assert await fleet.held() == set(second.accelerator_ids) > set(first.accelerator_ids)


async def test_replicas_spread_when_they_must_and_down_clears_every_host(fleet):
    await fleet.host("a")
    await fleet.host("b")
    [first, *_] = await fleet.deploy(compose(x="x-gpu: '1', scale: 3"))
    assert "The replicas of x are spread over a and b." in first.plan.notes
    assert await fleet.places() == {"app-x-1": "a", "app-x-2": "a", "app-x-3": "b"}
    assert len(await fleet.held()) == 3

    async def speakers():
        return {each.log.container for each in await fleet.call("stream_logs", "app")} == set(
            await fleet.places()
        )

    await eventually(speakers)
    assert [each.log.data for each in await fleet.call("stream_logs", "app-x-2")] == [b"hi\n"]
    await fleet.stop("b")
    partial = await fleet.call("stream_logs", "app")
    assert ["b is not online" in each.note for each in partial if each.note] == [True]
    with pytest.raises(errors.FailedPreconditionError, match=r"Not all of app was removed\. b is not online"):
        await fleet.call("remove_project", "app")
    assert await fleet.places() == {"app-x-3": "b"}
    await fleet.start("b", docker_host=f"unix://{fleet.shell.folder}/absent.sock")
    with pytest.raises(errors.FailedPreconditionError, match="On b: Cannot reach Docker"):
        await fleet.call("remove_project", "app")
    assert await fleet.places() == {"app-x-3": "b"}
    await fleet.stop("b")
    await fleet.start("b")
    await fleet.call("remove_project", "app")
    assert await fleet.is_empty()


async def test_a_service_that_moves_starts_before_it_leaves(fleet):
    await fleet.host("a")
    await fleet.host("b")
    await fleet.deploy(compose(x="gpus: all, x-machines: [a]"))
    with pytest.raises(errors.GpufleetError, match="On b: "):
        await fleet.deploy(compose(x="gpus: all, x-machines: [b], entrypoint: /absent"))
    assert await fleet.places() == {"app-x-1": "a"}
    replies = await fleet.deploy(compose(x="gpus: all, x-machines: [b]"))
    done = [each.progress.step for each in replies if each.progress.HasField("step")]
    assert actions(replies) == ["create app-x-1 on b", "remove app-x-1 on a"]
    assert [step.container.instance for step in done] == ["b", "a"]
    assert (fleet.engines["a"].names(), fleet.engines["a"].networks()) == ([], [])


async def test_volumes_keep_a_service_on_its_host_through_down_and_restarts(fleet):
    await fleet.host("a")
    await fleet.host("b")
    anywhere = compose(db="volumes: ['data:/data']") + "volumes: {data: }"
    await fleet.deploy(anywhere.replace("volumes: [", "x-machines: b, volumes: ["))
    await fleet.call("remove_project", "app")
    await fleet.stop("b")
    await fleet.inventory.stop()
    fleet.use(await fleet.services.inventory())
    with pytest.raises(errors.FailedPreconditionError, match="must stay with the volumes on b"):
        await fleet.deploy(anywhere)
    await fleet.start("b")
    assert actions(await fleet.deploy(anywhere, validate_only=True)) == ["create app-db-1 on b"]
    [first, *_] = await fleet.call("remove_project", "app", volumes=True)
    assert ("app_data" in first.plan.notes[0], fleet.engines["b"].volumes()) == (True, [])
    assert actions(await fleet.deploy(anywhere, validate_only=True)) == ["create app-db-1 on a"]


async def test_a_lost_reply_is_asked_again_of_the_same_shim_and_never_of_another(fleet, monkeypatch):
    await fleet.host("a")
    await fleet.host("b")
    real, asked = ShimClient.stream, []
    # It would find out from the shim that nothing was made, before the shim is stopped.
    monkeypatch.setattr("gpufleet_inventory.scheduling.reconciler.Reconciler._inquire", AsyncMock())

    async def losing_every_change(shim, method, request):
        if not getattr(request, "validate_only", False):
            asked.append(shim._peer)
            raise errors.DeadlineExceededError("No answer.")
        async for reply in real(shim, method, request):
            yield reply

    with monkeypatch.context() as patched:
        patched.setattr(ShimClient, "stream", losing_every_change)
        with pytest.raises(errors.UnavailableError, match="no other host was asked"):
            await fleet.deploy(compose(x="gpus: all"))
        with pytest.raises(errors.UnavailableError, match="gpufleet down other"):
            project = fleet.project(compose(x="gpus: all, x-machines: [a, b]"))
            project.name = "other"
            await fleet.call("run_container", project)
    assert (len(asked), len(set(asked))) == (6, 1)
    await fleet.stop("a")
    with pytest.raises(errors.FailedPreconditionError, match="app has containers on a, which may still run"):
        await fleet.deploy(compose(x="gpus: all"))
    await fleet.inventory.remove("a", force=True)
    assert actions(await fleet.deploy(compose(x="gpus: all"))) == ["create app-x-1 on b"]


async def test_a_plan_is_applied_as_it_was_shown_or_not_at_all(fleet):
    await fleet.host("a")
    text = compose(x="x-gpu: '1'")
    [shown] = await fleet.deploy(text, validate_only=True)
    assert await fleet.is_empty()
    taken = await fleet.call("allocate", accelerator_ids=shown.plan.steps[0].container.accelerator_ids)
    with pytest.raises(errors.FailedPreconditionError, match="outdated"):
        await fleet.deploy(text, plan_id=shown.plan.id)
    assert fleet.engines["a"].names() == []
    await fleet.call("release", taken.id)
    await fleet.deploy(text, plan_id=shown.plan.id)
    assert await fleet.held() == set(taken.accelerator_ids)


async def test_deploys_take_turns_and_go_on_without_their_caller(fleet):
    await fleet.host("a")
    request = DeployProjectRequest(project=fleet.project(compose(x="gpus: all")))
    stub = ProjectServiceStub(fleet.inventory.channel)
    first = stub.DeployProject(request, metadata=fleet.inventory.admin)
    assert actions([await first.read()]) == ["create app-x-1 on a"]
    first.cancel()
    second = [each async for each in stub.DeployProject(request, metadata=fleet.inventory.admin)]
    assert actions(second) == ["keep app-x-1 on a"]


async def test_down_breaks_off_a_deploy_that_would_wait_for_long(fleet):
    await fleet.host("a")
    text = compose(x="gpus: all", y="depends_on: {x: {condition: service_completed_successfully}}")
    deploying = asyncio.ensure_future(fleet.deploy(text))
    await eventually(fleet.engines["a"].names)
    await fleet.call("remove_project", "app")
    with pytest.raises(errors.FailedPreconditionError, match="broken off"):
        await deploying
    assert await fleet.is_empty()


async def test_runs_at_the_same_time_never_get_the_same_gpu(fleet):
    await fleet.host("a", gpus=1)
    await fleet.host("b", gpus=1)

    def run(name):
        project = fleet.project(compose(x="x-gpu: '1', network_mode: none"))
        project.name = name
        return fleet.call("run_container", project, detach=True)

    outcomes = await asyncio.gather(*map(run, ("one", "two", "three")), return_exceptions=True)
    assert [type(each) for each in outcomes if isinstance(each, Exception)] == [errors.ResourceExhaustedError]
    assert sorted((await fleet.places()).values()) == ["a", "b"]
    with pytest.raises(errors.AlreadyExistsError, match="is in use"):
        await run(next(iter((await fleet.containers()).values())).project)


async def test_a_host_that_refuses_is_passed_over_and_otherwise_named(fleet, tmp_path):
    await fleet.host("down", gpus=1, docker_host=f"unix://{tmp_path}/absent.sock")
    await fleet.host("no-toolkit", gpus=1)
    await fleet.host("a")
    for name, why in (("down", "Docker"), ("no-toolkit", "(?i)toolkit")):
        with pytest.raises(errors.FailedPreconditionError, match=f"On {name}: ") as raised:
            await fleet.deploy(compose(x=f"x-gpu: '1', x-machines: {name}"))
        assert raised.match(why)
        assert await fleet.is_empty()
    assert actions(await fleet.deploy(compose(x="x-gpu: '1'"))) == ["create app-x-1 on a"]
    project = fleet.project(compose(x="x-gpu: '1', x-machines: [down, no-toolkit, a], network_mode: none"))
    project.name = "one"
    await fleet.call("run_container", project, detach=True)
    assert await fleet.places() == {"app-x-1": "a", "one-x-1": "a"}


async def test_a_host_whose_docker_hangs_is_not_asked(fleet, monkeypatch):
    monkeypatch.setattr("gpufleet_docker.watchdog.INTERVAL_SECONDS", 0.05)
    await fleet.host("a")
    await fleet.host("b")
    with fleet.engines["a"].hung():
        await fleet.inventory.when("a", lambda each: each.info.problems)
        for keys in ("gpus: [{count: 2}]", "cpus: 1"):
            replies = await fleet.deploy(compose(x=keys), validate_only=True)
            assert (actions(replies), replies[0].plan.notes) == (["create app-x-1 on b"], [])
    await fleet.inventory.when("a", lambda each: not each.info.problems)


async def test_nothing_changes_anywhere_unless_every_shim_can_do_its_part(fleet, tmp_path):
    await fleet.host("a")
    await fleet.host("down", docker_host=f"unix://{tmp_path}/absent.sock")
    await fleet.inventory.add((await fleet.services.peer("watch", info=info_of())).address, "old")
    await fleet.inventory.when("old", lambda each: each.HasField("info"))
    for name, why in (("old", "The shim on old is too old.*Upgrade"), ("down", "On down: ")):
        with pytest.raises(errors.FailedPreconditionError, match=why):
            await fleet.deploy(compose(x="gpus: all, x-machines: a", y=f"gpus: all, x-machines: {name}"))
    assert await fleet.is_empty()


async def test_a_read_token_lists_and_no_more_and_unknown_fields_are_refused(fleet):
    await fleet.host("a")
    _, token = await fleet.call("create_token", "reader")
    project = fleet.project(compose(x="gpus: all"))
    assert await fleet.call("list_containers", token=token) == []
    calls = {
        "deploy_project": project,
        "run_container": project,
        "remove_project": "app",
        "stream_logs": "app",
    }
    for method, argument in calls.items():
        with pytest.raises(errors.PermissionDeniedError):
            await fleet.call(method, argument, token=token)
    project.services[0].gpus[0].MergeFromString(unknown_field())
    stub = ProjectServiceStub(fleet.inventory.channel)
    async with refused("FAILED_PRECONDITION", "Upgrade gpufleet"):
        await stub.DeployProject(DeployProjectRequest(project=project), metadata=fleet.inventory.admin).read()
    assert await fleet.is_empty()
