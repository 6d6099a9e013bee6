"""`stop`, `start`, `restart`, `pull` and the times of `logs`."""

import asyncio
import re

import pytest

from gpufleet.common.v1.user_pb2 import User
from gpufleet.errors import (
    FailedPreconditionError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
)
from tests.support.projects import compose
from tests.support.registry import registry_for
from tests.support.services import eventually
from tests.support.users import add_user

GPU = "x-gpu: '1'"


async def states(fleet):
    return {each.service: each.state for each in (await fleet.containers()).values()}


def started(fleet, service):
    return fleet.engines["a"].inspect(f"app-{service}-1")["State"]["StartedAt"]


def policy(fleet, service):
    return fleet.engines["a"].inspect(f"app-{service}-1")["HostConfig"]["RestartPolicy"]["Name"]


async def test_a_stopped_project_gives_its_gpus_back_and_starts_as_it_was(fleet):
    await fleet.host("a")
    await fleet.deploy(compose(model=f"{GPU}, restart: always", web="depends_on: [model]"))
    made, held = {each.id for each in (await fleet.containers()).values()}, await fleet.held()

    assert (await fleet.run("stop")).stderr == "Stopped app-web-1 on a.\nStopped app-model-1 on a.\n"
    assert await states(fleet) == {"model": "exited", "web": "exited"}
    assert (await fleet.held(), policy(fleet, "model")) == (set(), "no")
    assert "nothing to do" in (await fleet.run("stop", "app")).stderr

    await fleet.stop("a")
    await fleet.start("a")
    steps = (await fleet.json("start", "web"))["steps"]
    assert [step["container"]["service"] for step in steps] == ["model", "web"]
    assert (await fleet.held(), policy(fleet, "model")) == (held, "always")

    await fleet.run("stop", "model")
    assert await states(fleet) == {"model": "exited", "web": "running"}
    await fleet.run("deploy", "-y")
    assert (await fleet.held(), policy(fleet, "model")) == (held, "always")
    assert {each.id for each in (await fleet.containers()).values()} == made


async def test_start_takes_no_gpu_that_has_gone_to_another(fleet):
    await fleet.host("a", gpus=1)
    await fleet.deploy(compose(model=GPU))
    await fleet.call("stop_project", "app")
    allocation = await fleet.call("allocate", "1")
    with pytest.raises(ResourceExhaustedError):
        await fleet.call("start_project", "app")
    await fleet.call("release", allocation.id)

    fleet.file(compose(model=GPU, other=GPU))
    await fleet.run("deploy", "-y", "other")
    assert "has since gone to app-other-1" in (await fleet.run("start", "model", status=1)).stderr
    assert await states(fleet) == {"model": "exited", "other": "running"}

    await fleet.call("stop_project", "app")
    assert "has since gone to" in (await fleet.run("start", status=1)).stderr
    await fleet.run("deploy", "-y", "model")
    assert "has since gone to app-model-1" in (await fleet.run("start", "other", status=1)).stderr
    assert await states(fleet) == {"model": "running", "other": "exited"}


async def test_services_that_share_their_gpus_start_one_after_the_other(fleet):
    await fleet.host("a", gpus=1)
    fleet.file(compose(app="gpus: all", other="gpus: all"))
    await fleet.run("deploy", "-y", "app")
    await fleet.call("stop_project", "app")
    await fleet.run("deploy", "-y", "other")
    await fleet.call("start_project", "app")
    assert await states(fleet) == {"app": "running", "other": "running"}
    # The service goes before the project of its name.
    await fleet.run("stop", "app")
    assert await states(fleet) == {"app": "exited", "other": "running"}


async def test_a_failed_deploy_leaves_a_stopped_project_stopped(fleet):
    await fleet.host("a")
    model = f"{GPU}, restart: always"
    await fleet.deploy(compose(model=model))
    await fleet.call("stop_project", "app")
    with pytest.raises(FailedPreconditionError, match="cannot start"):
        await fleet.deploy(compose(model=model, web="depends_on: [model], entrypoint: [/nothing]"))
    assert (await fleet.held(), policy(fleet, "model")) == (set(), "no")
    await fleet.call("start_project", "app")
    assert policy(fleet, "model") == "always"


async def test_a_start_and_allocations_at_once_never_share_a_gpu(fleet):
    await fleet.host("a", gpus=1)
    await fleet.deploy(compose(model=GPU))
    await fleet.call("stop_project", "app")
    calls = [fleet.call("allocate", "1"), fleet.call("start_project", "app"), fleet.call("allocate", "1")]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert sum(not isinstance(outcome, ResourceExhaustedError) for outcome in outcomes) == 1


async def test_users_control_only_their_own_and_within_their_limit(fleet):
    await fleet.host("a")
    alice, bob = await add_user(fleet.inventory, "alice", max_gpus=1), await add_user(fleet.inventory, "bob")
    project = fleet.project(compose(model=GPU))
    await alice.deploy_project(project)
    for method in ("stop_project", "start_project", "restart_project"):
        with pytest.raises(PermissionDeniedError):
            await getattr(bob, method)("app")
    await alice.stop_project("app")
    await alice.allocate(accelerator_ids=["1" if "0" in await index_of(fleet) else "0"], instance="a")
    with pytest.raises(ResourceExhaustedError, match="may hold 1 GPU"):
        await alice.start_project("app")


async def index_of(fleet):
    [host], [container] = await fleet.call("list_instances"), (await fleet.containers()).values()
    return [str(gpu.index) for gpu in host.info.accelerators if gpu.id in container.accelerator_ids]


async def test_restart_keeps_its_gpus_takes_its_followers_along_and_happens_once(fleet):
    await fleet.host("a")
    follows = "depends_on: {model: {condition: service_started, restart: true}}"
    await fleet.deploy(
        compose(model=GPU, follower=follows, joined="pid: 'service:model'", apart="init: false")
    )
    names = ["model", "follower", "joined", "apart"]
    before, held = {name: started(fleet, name) for name in names}, await fleet.held()
    await fleet.call("restart_project", "app", "model", request_id="once")
    after = {name: started(fleet, name) for name in names}
    assert [name for name in names if before[name] != after[name]] == ["model", "follower", "joined"]
    assert await fleet.call("restart_project", "app", "model", request_id="once") == []
    assert ({name: started(fleet, name) for name in names}, await fleet.held()) == (after, held)


async def test_start_waits_for_what_a_service_depends_on(fleet):
    await fleet.host("a")
    once = "{image: busybox, command: [sh, -c, 'test ! -e /tmp/ran && touch /tmp/ran']}"
    waits = "depends_on: {setup: {condition: service_completed_successfully}}"
    await fleet.deploy(f"{compose(web=waits)}  setup: {once}\n")
    await fleet.call("stop_project", "app")
    refusal = (await fleet.run("start", status=1)).stderr
    assert "app-setup-1 exited with status 1, and app-web-1 waits for it" in refusal
    assert (await states(fleet))["web"] == "exited"


async def test_wrong_names_are_told(fleet):
    await fleet.host("a")
    assert "Name a project" in (await fleet.run("stop", status=2)).stderr
    assert "gpufleet cancel" in (await fleet.run("stop", "job@1", status=2)).stderr
    await fleet.deploy(compose(web="init: false"))
    for arguments, words in (
        (["nil"], "No project"),
        (["app", "nil"], "It has web"),
        (["app-web-1"], "app web"),
    ):
        with pytest.raises(NotFoundError, match=words):
            await fleet.call("stop_project", arguments[0], arguments[1:])
    assert "Name its container: app-web-1" in (await fleet.run("exec", "web", "true", status=1)).stderr
    (fleet.shell.folder / "compose.yaml").write_text("services: [")
    await fleet.run("stop", "app")


async def test_pull_gets_a_newer_image_and_leaves_the_change_to_deploy(fleet):
    await fleet.host("a")
    engine = fleet.engines["a"]
    with registry_for(engine) as registry:
        image = registry.push("model", "VERSION=1")
        text = compose(model="init: false").replace("busybox", image)
        fleet.file(f"{text}  built: {{build: ., profiles: [more]}}\n")
        assert f"Pulled {image} on a." in (await fleet.run("pull")).stderr
        assert engine.names() == []
        await fleet.run("deploy", "-y")

        registry.push("model", "VERSION=2")
        (fleet.shell.folder / "compose.yaml").unlink()
        assert [pull["image"] for pull in (await fleet.json("pull", "app"))["pulls"]] == [image]
        assert "VERSION=1" in engine.inspect("app-model-1")["Config"]["Env"]
        await fleet.deploy(text)
        assert "VERSION=2" in engine.inspect("app-model-1")["Config"]["Env"]

        registry.served.clear()
        assert f"Cannot pull {image}" in (await fleet.run("pull", "model", status=1)).stderr


async def test_logs_take_a_time_and_show_times(fleet):
    await fleet.host("a")
    await fleet.deploy(compose(web="init: false"))

    async def lines(count):
        async def check():
            replies = await fleet.call("stream_logs", "app")
            return b"".join(reply.log.data for reply in replies) == b"hi\n" * count

        await eventually(check)

    await lines(1)
    await fleet.call("restart_project", "app")
    await lines(2)
    stamps = re.findall(r"(?m)^(\d{4}-\S+Z) hi$", (await fleet.run("logs", "-t")).stdout)
    assert len(stamps) == 2
    assert (await fleet.run("logs", "web", "--since", stamps[1][:25] + "Z")).stdout == "hi\n"
    assert (await fleet.run("logs", "--since", "1h")).stdout == "hi\nhi\n"
    assert "Write it like" in (await fleet.run("logs", "--since", "noon", status=2)).stderr


async def test_logs_take_a_service_of_the_folder_before_someone_elses_project(fleet):
    await fleet.host("a")
    await fleet.deploy(compose(web="init: false").replace("echo hi", "echo private"))
    _, token = await fleet.call("create_user", User(name="bob"))
    fleet.shell.environment["GPUFLEET_TOKEN"] = token
    assert "belongs to" in (await fleet.run("logs", "app", status=1)).stderr
    (fleet.shell.folder / "compose.yaml").write_text(f"name: bobs\n{compose(app='init: false')}")
    await fleet.run("deploy", "-y")

    async def prints_his_own():
        return (await fleet.run("logs", "app")).stdout == "hi\n"

    await eventually(prints_his_own)
