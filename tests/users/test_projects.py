"""Whose a project, a volume and a network are, and a user's limits on containers, on real engines."""

import asyncio
from datetime import timedelta

import pytest

from gpufleet import errors
from gpufleet.common.v1.user_pb2 import Requester, User
from gpufleet.shim.v1.workload_service_pb2 import StreamLogsRequest
from gpufleet_rpc import channels
from gpufleet_rpc.addresses import UnixAddress
from tests.support.containers import Caller
from tests.support.events import Story
from tests.support.projects import compose
from tests.support.services import refused
from tests.support.users import add_user
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("user-projects")

WITH_DATA = compose(x="x-gpu: '1', volumes: ['data:/data']") + "volumes: {data: }"


@pytest.fixture(autouse=True)
def quick_trials(monkeypatch):
    monkeypatch.setattr("gpufleet_shim.projects.rollout.TRIAL_SECONDS", 0.05)


def notes(replies):
    return " ".join(note for reply in replies for note in (*reply.plan.notes, reply.progress.note))


def named(fleet, name, keys):
    project = fleet.project(compose(x=keys))
    project.name = name
    del project.networks[:]
    project.services[0].engine_config.update({"HostConfig": {}, "NetworkingConfig": {}})
    return project


async def test_a_project_is_its_users_until_its_data_is_gone(fleet, inventory, admin, alice, bob):
    await fleet.host("a")
    app = fleet.project(WITH_DATA)
    await alice.deploy_project(app, owner="root")
    before = await fleet.containers()
    assert [(one.owner, one.user) for one in before.values()] == [("alice", "alice")]
    for call in (bob.remove_project("app"), bob.stream_logs("app"), bob.stream_logs("app-x-1")):
        with pytest.raises(errors.PermissionDeniedError, match="belongs to alice"):
            await call
    assert await fleet.containers() == before
    for person in (alice, admin):
        await eventually(lambda person=person: person.stream_logs("app"))
    for _state in ("running", "down"):
        for call in (
            bob.deploy_project(app),
            bob.deploy_project(app, validate_only=True),
            bob.run_container(app),
        ):
            with pytest.raises(errors.AlreadyExistsError, match=r"a project of alice.* -p NAME"):
                await call
        await alice.remove_project("app")
    with pytest.raises(errors.PermissionDeniedError):
        await bob.remove_project("app", volumes=True)
    assert [item.project for item in (await alice.who_am_i()).holdings.items] == ["app"]
    await alice.remove_project("app", volumes=True)
    await bob.deploy_project(app)
    told = await Story(inventory).events("gpus_taken", "gpus_returned")
    assert [event.actor.user for event in told] == ["alice", "alice", "bob"]


async def test_of_two_who_deploy_one_name_at_once_one_gets_it(fleet, alice, bob):
    for name in "ab":
        await fleet.host(name)
    app = fleet.project(compose(x="x-gpu: '1'"))
    calls = (alice.deploy_project(app), bob.run_container(app, detach=True), bob.deploy_project(app))
    results = await asyncio.gather(*calls, return_exceptions=True)
    [container] = await alice.list_containers()
    assert isinstance(results[0], errors.AlreadyExistsError) == (container.user == "bob")
    assert isinstance(results[2], errors.AlreadyExistsError) == (container.user == "alice")


async def test_an_admins_plan_says_whose_work_it_replaces(fleet, admin, alice):
    await fleet.host("a")
    first, second = (fleet.project(compose(x=f"hostname: {name}")) for name in ("one", "two"))
    await alice.deploy_project(first)
    assert "belongs" not in notes(await alice.deploy_project(second, validate_only=True))
    assert "app belongs to alice." in notes(await admin.remove_project("app", validate_only=True))
    assert "app belongs to alice, and this replaces" in notes(await admin.deploy_project(first, owner="lab"))
    assert [(one.owner, one.user) for one in await alice.list_containers()] == [("lab", "")]
    with pytest.raises(errors.PermissionDeniedError, match=r"lab \(made by an admin\)"):
        await alice.remove_project("app")
    assert "belongs" not in notes(await admin.deploy_project(second, owner="lab", validate_only=True))
    assert "belongs to lab" in notes(await admin.deploy_project(second, owner="ops", validate_only=True))


async def test_a_user_keeps_their_data_and_their_limits_after_an_admins_deploy(fleet, admin, alice):
    await fleet.host("a")
    app = fleet.project(WITH_DATA)
    await alice.deploy_project(app)
    with pytest.raises(errors.FailedPreconditionError, match="app-x-1 belongs to alice, and would stay"):
        await admin.deploy_project(fleet.project(compose(x="profiles: [off]", y="init: false")))
    with pytest.raises(errors.AlreadyExistsError, match="in use by alice"):
        await admin.run_container(app)
    await admin.deploy_project(app)
    await admin.remove_project("app")
    await alice.deploy_project(app)
    await alice.remove_project("app", volumes=True)
    assert fleet.engines["a"].volumes() == []


async def test_a_hold_stays_the_users_until_an_admins_deploy_has_worked(fleet, inventory, admin):
    await fleet.host("a")
    alice = await add_user(inventory, "alice", max_time=timedelta(hours=1))
    await alice.deploy_project(app := fleet.project(compose(x="x-gpu: '1'")))

    async def terms():
        [container] = await alice.list_containers()
        return container.HasField("expire_time"), (await alice.who_am_i()).holdings.gpu_count

    with pytest.raises(errors.FailedPreconditionError, match="running again"):
        await admin.deploy_project(fleet.project(compose(x="x-gpu: '1', entrypoint: nothing")), owner="ops")
    assert await terms() == (True, 1)
    await admin.deploy_project(app, owner="ops")
    assert await terms() == (False, 0)


async def test_a_containers_name_is_refused_with_its_owner_and_finds_ones_own_logs(fleet, alice, bob):
    await fleet.host("a")
    await alice.deploy_project(named(fleet, "hers", "container_name: lab"))
    his = named(fleet, "his", "container_name: lab")
    with pytest.raises(errors.AlreadyExistsError, match=r"taken by a container of alice.* -p NAME"):
        await bob.deploy_project(his)
    await fleet.host("b")
    await bob.deploy_project(his)
    for person in (alice, bob):
        told = await eventually(lambda person=person: person.stream_logs("lab"))
        assert [reply.log.data for reply in told] == [b"hi\n"]


async def test_the_volume_of_a_users_run_is_listed_and_can_be_deleted(fleet, run, alice):
    await fleet.host("a")
    await run("run", "--name", "job", "-v", "cache:/c", "busybox", "true", GPUFLEET_TOKEN=alice.token)
    assert [item.volumes for item in (await alice.who_am_i()).holdings.items] == [["cache"]]
    assert "project  job   a     -     cache" in (await run("user", "rm", "alice")).stdout
    await run("down", "job", "--volumes", "-y")
    assert fleet.engines["a"].volumes() == []


async def test_the_shim_keeps_users_apart_by_itself(fleet, alice):
    await fleet.host("a")
    app, bob = fleet.project(WITH_DATA), Requester(user=User(name="bob"))
    await alice.deploy_project(app)
    async with channels.connect(UnixAddress(fleet.shims["a"].state_dir / "shim.sock")) as channel:
        shim = Caller(channel)
        logs = shim.stub.StreamLogs(StreamLogsRequest(project="app", requester=bob)).read()
        for call in (logs, shim.apply(app, requester=bob), shim.remove("app", volumes=True, requester=bob)):
            async with refused("PERMISSION_DENIED", "belongs to alice"):
                await call
        app.name = "other"
        del app.volumes[:], app.networks[:]
        app.services[0].engine_config.Clear()
        async with refused("RESOURCE_EXHAUSTED", "1 GPU where 0 were planned"):
            await shim.apply(app, requester=bob)
    assert fleet.engines["a"].names() == ["app-x-1"]


async def test_another_users_volume_or_network_is_refused(fleet, run, alice, bob):
    await fleet.host("a")
    engine = fleet.engines["a"]
    engine.api("POST", "/volumes/create", {"Name": "models"})
    await alice.deploy_project(
        fleet.project(compose(x="volumes: ['data:/data', /anonymous]") + "volumes: {data: }")
    )

    async def sh(person, *flags, status=0):
        return (
            await run("run", *flags, "busybox", "true", status=status, GPUFLEET_TOKEN=person.token)
        ).stderr

    for _time in range(2):
        await sh(alice, "-v", "cache:/c", "-v", "app_data:/d", "--network", "app_default")
    [anonymous] = (name for name in engine.volumes() if len(name) == 64)
    network_id, host_id = (engine.api("GET", f"/networks/{name}")["Id"] for name in ("app_default", "host"))
    for flags, status, cause in [
        ("-v cache:/c", 1, "volume cache belongs to alice"),
        ("-v app_data:/d", 1, "volume app_data belongs to alice"),
        ("-v models:/m", 1, "belongs to an admin"),
        ("--network app_default", 1, "network app_default belongs to alice"),
        (f"--network {host_id[:12]}", 1, "has no network named"),
        (f"--network {network_id}", 2, "no name for a user's network"),
        (f"-v {anonymous}:/a", 2, "no name for a user's volume"),
    ]:
        assert cause in await sh(bob, *flags.split(), status=status)
    for keys, top_level, cause in [
        ("volumes: ['v:/v']", "volumes: {v: {name: app_data}}", "belongs to alice"),
        ("volumes: ['v:/v']", "volumes: {v: {name: app_data, external: true}}", "belongs to alice"),
        ("networks: [n]", "networks: {n: {name: app_default, external: true}}", "belongs to alice"),
        ("networks: [n]", f"networks: {{n: {{name: '{host_id}'}}}}", "no name for a user's network"),
    ]:
        file = fleet.file(compose(x=keys) + top_level)
        status = 2 if "no name" in cause else 1
        assert (
            cause
            in (
                await run("deploy", "-y", "-p", "his", "-f", file, status=status, GPUFLEET_TOKEN=bob.token)
            ).stderr
        )
    await run("user", "set", "bob", "--grant", "volume=models")
    await sh(bob, "-v", "models:/m:ro")


async def test_containers_count_towards_the_limit_and_a_lowered_one_allows_changes(fleet, inventory, admin):
    await fleet.host("a", gpus=4)
    alice = await add_user(inventory, "alice", max_gpus=2)
    for keys in ("gpus: all", "x-gpu: '1', scale: 3"):
        with pytest.raises(errors.ResourceExhaustedError, match="may hold 2 GPUs at once"):
            await alice.deploy_project(fleet.project(compose(x=keys)), validate_only=True)
    await alice.deploy_project(fleet.project(compose(x="x-gpu: '2'")))
    with pytest.raises(errors.ResourceExhaustedError, match=r"holds the project app \(2 GPUs on a\)"):
        await alice.allocate("1")
    await admin.update_user("alice", User(max_gpus=1), "max_gpus")
    await alice.deploy_project(fleet.project(compose(x="x-gpu: '2', hostname: new")))
    assert len(await fleet.held()) == 2


async def test_a_user_runs_on_the_gpus_that_they_have_reserved(fleet, inventory, bob):
    for name in "ab":
        await fleet.host(name, gpus=4)
    alice = await add_user(inventory, "alice", max_gpus=2)
    reserved = (held := await alice.allocate(accelerator_ids=["1", "3"], instance="b")).accelerator_ids

    async def gpus(person, *flags, status=0):
        script = ("busybox", "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES")
        done = await fleet.run("run", *flags, *script, status=status, GPUFLEET_TOKEN=person.token)
        return done.stderr if status else done.stdout.strip().split(",")

    assert await gpus(alice, "--gpu", "2") == reserved
    assert await gpus(alice, "--gpu-id", reserved[1]) == reserved[1:]
    assert "held by allocation" in await gpus(bob, "--gpu-id", reserved[0], status=1)
    await asyncio.gather(*(alice.deploy_project(named(fleet, name, "x-gpu: '1'")) for name in ("one", "two")))
    assert sorted(c.accelerator_ids[0] for c in await alice.list_containers()) == sorted(reserved)
    assert "would make 3" in await gpus(alice, "--gpu", "1", status=1)
    await alice.release(held.id)
    assert ((await alice.who_am_i()).holdings.gpu_count, await fleet.held()) == (2, set(reserved))


@pytest.mark.parametrize("reserved", ["0", "1"])
async def test_a_reserved_gpu_goes_before_one_that_a_stopped_project_gave_back(
    fleet, inventory, admin, reserved
):
    await fleet.host("a")
    alice = await add_user(inventory, "alice", max_gpus=1)
    app = fleet.project(compose(x="x-gpu: '1'"))
    in_the_way = await admin.allocate(accelerator_ids=[reserved], instance="a")
    await alice.deploy_project(app)
    await admin.release(in_the_way.id)
    fleet.engines["a"].api("POST", "/containers/app-x-1/kill")
    await fleet.inventory.when("a", lambda host: not any(use.holders for use in host.usage.accelerators))
    allocation = await alice.allocate(accelerator_ids=[reserved], instance="a")
    await alice.deploy_project(app)
    assert (await fleet.containers())["app-x-1"].accelerator_ids == allocation.accelerator_ids


async def test_reserved_gpus_are_found_on_whichever_hosts_they_are(fleet, inventory):
    alice = await add_user(inventory, "alice", max_gpus=3)
    for name, count in (("a", "1"), ("b", "2")):
        await fleet.host(name, gpus=4)
        await alice.allocate(count, instance=name)
    reserved = await fleet.held()

    async def planned(keys):
        replies = await alice.deploy_project(fleet.project(compose(x=keys)), validate_only=True)
        containers = [step.container for reply in replies for step in reply.plan.steps]
        assert {id_ for container in containers for id_ in container.accelerator_ids} <= reserved
        return sorted(container.instance for container in containers)

    assert await planned("x-gpu: '2'") == ["b"]
    assert await planned("x-gpu: '1', scale: 3") == ["a", "b", "b"]
    with pytest.raises(errors.ResourceExhaustedError, match="may hold 3 GPUs"):
        await planned("x-gpu: '1', scale: 4")


async def test_no_other_gpu_stands_in_for_a_reserved_one_that_the_user_has_put_to_use(fleet, inventory):
    """As when two deploys were planned on one reservation, with a restart of the inventory between them."""
    await fleet.host("a", gpus=4)
    alice = await add_user(inventory, "alice", max_gpus=2)
    reserved = (await alice.allocate("2")).accelerator_ids
    await alice.deploy_project(named(fleet, "one", "x-gpu: '2'"))
    async with (
        channels.connect(UnixAddress(fleet.shims["a"].state_dir / "shim.sock")) as channel,
        refused("RESOURCE_EXHAUSTED", "2 GPUs where 0 were planned"),
    ):
        await Caller(channel).apply(
            named(fleet, "two", "x-gpu: '2'"),
            requester=Requester(user=User(name="alice")),
            planned_accelerator_ids=reserved,
        )
