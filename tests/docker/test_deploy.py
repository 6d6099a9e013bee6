import itertools
import json
import time

import pytest

from gpufleet.common.v1 import project_pb2 as pb
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.shim.v1.workload_service_pb2 import AllocateRequest, ReleaseRequest
from gpufleet_docker.engine import Engine
from gpufleet_docker.errors import EngineRefusalError
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree
from tests.support.containers import FOREVER, make_nodes, project, service
from tests.support.services import refused
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("docker"), pytest.mark.shim_only]

APP = "demo-app-1"
MIB = 2**20


def after(name, condition=pb.CONDITION_STARTED, **fields):
    return [pb.Dependency(service=name, condition=condition, **fields)]


async def test_no_change_an_update_and_a_recreate_by_container_id(shim, engine):
    async def deploy(gpus=1, **limits):
        wanted, there = project(service(gpus=gpus, host=limits)), engine.names()
        planned = await shim.apply(wanted, validate_only=True)
        assert engine.names() == there
        done = await shim.apply(wanted)
        assert (done.actions, done.gpus) == (planned.actions, planned.gpus)
        now = engine.inspect(APP)
        assert (now["Id"], now["State"]["Running"]) == (done.steps[0].container.id, True)
        assert set(now["HostConfig"]["DeviceRequests"][0]["DeviceIDs"]) == done.gpus[APP]
        assert await shim.holders() == {each: ["demo"] for each in done.gpus[APP]}
        return done.actions[APP], now, done

    _, first, made = await deploy(Memory=64 * MIB)
    action, kept, _ = await deploy(Memory=64 * MIB)
    assert (action, kept["Id"], kept["State"]) == ("keep", first["Id"], first["State"])

    action, updated, news = await deploy(Memory=512 * MIB, NanoCpus=5 * 10**8)
    assert (action, updated["Id"], updated["State"]) == ("update", first["Id"], first["State"])
    assert (updated["HostConfig"]["Memory"], updated["HostConfig"]["NanoCpus"]) == (512 * MIB, 5 * 10**8)
    assert news.steps[0].reason == "cpus, memory changed"

    action, lifted, news = await deploy(Memory=512 * MIB)
    assert (action, lifted["HostConfig"]["NanoCpus"], news.gpus) == ("recreate", 0, made.gpus)

    action, grown, news = await deploy(gpus=2, Memory=512 * MIB)
    assert (action, news.steps[0].reason) == ("recreate", "the device request changed")
    assert len({first["Id"], lifted["Id"], grown["Id"]}) == 3
    assert (engine.names(), made.gpus[APP] < news.gpus[APP]) == ([APP], True)


async def test_a_new_image_a_stopped_container_and_a_dropped_service(shim, engine):
    engine.import_image("moving:1", "ENV A=1")
    app = service(image="moving:1")
    await shim.apply(project(app, service("idle"), service("off", gpus=1), service("gone", gpus=1)))
    engine.import_image("moving:1", "ENV A=2")
    engine.api("POST", "/containers/demo-idle-1/stop")
    news = await shim.apply(project(app, service("idle"), disabled_services=["off"]))
    assert news.actions == {APP: "recreate", "demo-idle-1": "start", "demo-gone-1": "remove"}
    assert [engine.inspect(each)["State"]["Running"] for each in engine.names()] == [True] * 3
    assert len(await shim.holders()) == 1


async def test_who_shares_gpus_within_a_project(shim):
    ids = await shim.gpu_ids()
    services = [
        service("own", gpus=1, replicas=[1, 2]),
        *(service(name, gpus="all") for name in "ab"),
        *(service(name, gpus=["0"]) for name in "cd"),
    ]
    await shim.stub.Allocate(AllocateRequest(allocation_id="a1", gpu=GpuRequest(accelerator_ids=["3"])))
    async with refused("RESOURCE_EXHAUSTED", "a1"):
        await shim.apply(project(service(gpus="all")))
    await shim.stub.Release(ReleaseRequest(allocation_id="a1"))
    gpus = (await shim.apply(project(*services), validate_only=True)).gpus
    assert gpus["demo-c-1"] == gpus["demo-d-1"] == {ids[0]}
    assert len(gpus["demo-own-1"] | gpus["demo-own-2"] | {ids[0]}) == 3
    assert gpus["demo-a-1"] == gpus["demo-b-1"] == set(ids) - gpus["demo-own-1"] - gpus["demo-own-2"]


async def test_services_that_swap_gpus_never_run_on_one_together(shim, engine):
    await shim.apply(project(service("a", gpus=["0"]), service("b", gpus=["1"])))
    old_b, since = engine.inspect("demo-b-1")["Id"], time.time()
    await shim.apply(project(service("a", gpus=["1"]), service("b", gpus=["0"])))
    lines = engine.api("GET", "/events", since=since, until=time.time()).splitlines()
    events = [(each["Action"], each["Actor"]["ID"]) for each in map(json.loads, lines)]
    assert events.index(("die", old_b)) < events.index(("start", engine.inspect("demo-a-1")["Id"]))


@pytest.mark.parametrize(
    ("config", "words"),
    [({"Cmd": ["nothing"]}, "cannot start"), ({"Cmd": ["sh", "-c", "echo why; exit 9"]}, "exited at once")],
)
async def test_a_recreate_that_fails_brings_the_old_container_back(shim, engine, monkeypatch, config, words):
    monkeypatch.setattr("gpufleet_shim.projects.rollout.TRIAL_SECONDS", 60)
    always = {"RestartPolicy": {"Name": "always"}}
    await shim.apply(project(service(gpus=1, host=always)))
    old, held = engine.inspect(APP), await shim.holders()
    async with refused("FAILED_PRECONDITION", words):
        await shim.apply(project(service(gpus=2, host=always, config=config)))
    now = engine.inspect(APP)
    assert (now["Id"], now["State"]["Running"], engine.names()) == (old["Id"], True, [APP])
    assert (now["HostConfig"]["RestartPolicy"]["Name"], await shim.holders()) == ("always", held)


async def test_a_removal_that_docker_fails_once_is_tried_again(shim, engine, monkeypatch):
    await shim.apply(project(service()))
    truly, refusals = (
        Engine.call,
        [EngineRefusalError(500, "unable to remove filesystem: directory not empty")],
    )

    async def call(self, method, *rest, **query):
        if method == "DELETE" and refusals:
            raise refusals.pop()
        return await truly(self, method, *rest, **query)

    monkeypatch.setattr(Engine, "call", call)
    async with refused("FAILED_PRECONDITION", "cannot start"):
        await shim.apply(project(service(config={"Cmd": ["nothing"]})))
    assert (refusals, engine.names()) == ([], [APP])


async def test_dependencies_start_in_order(shim, engine, tmp_path):
    data = {"Binds": [f"{tmp_path}:/data"]}
    check = {
        "Healthcheck": {"Test": ["CMD", "test", "-e", "/data/db"], "Interval": 5 * 10**7, "Retries": 999}
    }
    wanted = project(
        service(
            "app",
            f"cat /data/db >/data/app; {FOREVER}",
            host=data,
            dependencies=after("db", pb.CONDITION_HEALTHY),
        ),
        service(
            "db",
            f"sleep 0.2; cp /data/init /data/db; {FOREVER}",
            host=data,
            config=check,
            dependencies=after("init", pb.CONDITION_COMPLETED),
        ),
        service("init", "sleep 0.2; echo ready >/data/init", host=data),
    )
    assert list((await shim.apply(wanted)).actions) == ["demo-init-1", "demo-db-1", APP]
    await eventually(lambda: (tmp_path / "app").exists() and (tmp_path / "app").read_text() == "ready\n")
    await shim.until_facts(
        lambda facts: [each.health for each in facts.usage.containers] == ["", "healthy", ""]
    )


@pytest.mark.parametrize(
    ("script", "condition", "words"),
    [
        ("exit 4", pb.CONDITION_COMPLETED, "exited with status 4"),
        (FOREVER, pb.CONDITION_HEALTHY, "has no health check"),
        (FOREVER, pb.CONDITION_COMPLETED, "did not finish within"),
    ],
)
async def test_a_dependency_that_fails_undoes_the_deploy(shim, engine, monkeypatch, script, condition, words):
    monkeypatch.setattr("gpufleet_shim.projects.rollout.DEPENDENCY_SECONDS", 0 if "within" in words else 60)
    services = service(gpus=1, dependencies=after("db", condition)), service("db", script)
    async with refused("FAILED_PRECONDITION", words):
        await shim.apply(project(*services, volumes=[pb.EngineResource(name="demo_data")]))
    assert (engine.names(), engine.volumes(), await shim.holders()) == ([], [], {})


async def test_a_deploy_outlives_its_caller_and_a_removal_breaks_it_off(shim, engine):
    def waiting(script):
        return project(service(dependencies=after("init", pb.CONDITION_COMPLETED)), service("init", script))

    call = shim.start_apply(waiting("sleep 0.2"))
    assert "Waiting for demo-init-1" in (await call.read()).progress.note
    call.cancel()
    await eventually(lambda: engine.inspect(APP)["State"]["Running"])
    await shim.remove()
    call = shim.start_apply(waiting(FOREVER))
    await call.read()
    await shim.remove()
    async with refused("FAILED_PRECONDITION", "the project was removed"):
        await call.read()
    assert engine.names() == []


async def test_dependents_follow_a_recreated_service(shim, engine):
    def stack(version):
        return project(
            service("db", config={"Env": [f"V={version}"]}),
            service("sidecar", host={"PidMode": "service:db"}),
            service("app", dependencies=after("db", restart=True)),
        )

    await shim.apply(stack(1))
    assert set((await shim.apply(stack(1))).actions.values()) == {"keep"}
    before = engine.inspect(APP)
    news = await shim.apply(stack(2))
    assert news.actions == {"demo-db-1": "recreate", "demo-sidecar-1": "recreate", APP: "start"}
    mode, now = engine.inspect("demo-sidecar-1")["HostConfig"]["PidMode"], engine.inspect(APP)
    assert mode == f"container:{engine.inspect('demo-db-1')['Id']}"
    assert (now["Id"], now["State"]["StartedAt"] != before["State"]["StartedAt"]) == (before["Id"], True)


async def test_networks_and_volumes(shim, engine):
    def stack(version, networks):
        host = {"Binds": ["demo_data:/named"], "Mounts": [{"Type": "volume", "Target": "/mounted"}]}
        host["NetworkMode"] = networks[0]
        config = {"Volumes": {"/declared": {}}, "Env": [f"V={version}"]}
        config["NetworkingConfig"] = {"EndpointsConfig": {name: {"Aliases": ["web"]} for name in networks}}
        resources = [pb.EngineResource(name=name) for name in networks]
        return project(
            service(host=host, config=config),
            networks=resources,
            volumes=[pb.EngineResource(name="demo_data")],
        )

    def volumes():
        return {each["Destination"]: each["Name"] for each in engine.inspect(APP)["Mounts"]}

    await shim.apply(stack(1, ["demo_a", "demo_b"]))
    joined, first = engine.inspect(APP)["NetworkSettings"]["Networks"], volumes()
    assert [{"app", "web", APP} <= set(joined[name]["Aliases"]) for name in ("demo_a", "demo_b")] == [
        True
    ] * 2
    for version in (2, 3):
        await shim.apply(stack(version, ["demo_a"]))
    assert (len(first), volumes(), engine.networks()) == (3, first, ["demo_a"])
    visitor = service("visitor", "ping -c1 app && ping -c1 demo-app-1", host={"NetworkMode": "demo_a"})
    assert (await shim.run(visitor)).exit_code == 0
    await shim.remove(volumes=True)
    assert (engine.names(), engine.networks(), engine.volumes()) == ([], [], [])


async def test_what_is_another_shims_is_not_touched(shim, start_shim, engine, tmp_path):
    other_host = Tree(tmp_path / "other")
    add_nvidia(other_host, count=1)
    other = await start_shim(other_host, engine.url)
    data = [pb.EngineResource(name="demo_data")]
    await other.apply(project(service(), volumes=data))
    async with refused("ALREADY_EXISTS", f"is named {APP}"):
        await shim.apply(project(service()))
    async with refused("ALREADY_EXISTS", "external: true"):
        await shim.apply(project(service("mine"), volumes=data))
    async with refused("NOT_FOUND", "docker network create absent"):
        await shim.apply(project(service("mine"), networks=[pb.EngineResource(name="absent", external=True)]))
    assert (await shim.remove(volumes=True)).steps == []
    await other.remove()
    assert engine.volumes() == ["demo_data"]


async def test_two_shims_on_one_engine_share_a_projects_network(start_shim, tmp_path, engine):
    shims = []
    for name in "ab":
        tree = Tree(tmp_path / name)
        tree.add_host(name)
        add_nvidia(tree, count=1)
        make_nodes(tree)
        shims.append(await start_shim(tree, engine.url))
        own = service(name, gpus=1, host={"NetworkMode": "demo_default"})
        await shims[-1].apply(project(own, networks=[pb.EngineResource(name="demo_default")]))
    assert [list((await each.holders()).values()) for each in shims] == [[["demo"]]] * 2
    await shims[0].remove()
    assert (engine.names(), engine.networks()) == (["demo-b-1"], ["demo_default"])
    await shims[1].remove()
    assert engine.networks() == []


async def test_secrets_stay_in_the_container(shim, engine, capfd):
    def secret(value):
        login = pb.RegistryCredential(registry="docker.io", username="ana", password="hunter-login")
        return project(service(config={"Env": [f"TOKEN={value}"]}), credentials=[login])

    replies = [await shim.apply(secret(value)) for value in ("hunter-1", "hunter-2")]
    assert replies[1].steps[0].reason == "the environment changed"
    config = engine.inspect(APP)["Config"]
    files = [path.read_bytes() for path in shim.state_dir.rglob("*") if path.is_file()]
    assert "TOKEN=hunter-2" in config["Env"]
    assert "hunter" not in str([replies, await shim.facts(), config["Labels"], files, capfd.readouterr()])


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (project(service(), name="../up"), "no project name"),
        (project(service(), volumes=[pb.EngineResource(name="v")]), "no volume named 'v'"),
        (project(service(), volumes=[pb.EngineResource(name="_data")]), "no volume named '_data'"),
        (
            project(service(), networks=[pb.EngineResource(name="default")]),
            "network name 'default' for itself",
        ),
        (project(service(), service()), "More than one service"),
        (project(service(container_name="one", replicas=[1, 2])), "More than one container"),
        (project(service(dependencies=after("db"))), "not on this host"),
        (
            project(*(service(a, dependencies=after(b)) for a, b in itertools.permutations("ab"))),
            "each other",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_project_that_makes_no_sense(shim, wrong, words):
    async with refused("INVALID_ARGUMENT", words):
        await shim.apply(wrong)


async def test_one_letter_is_enough_where_docker_allows_it(shim, engine):
    networks = [pb.EngineResource(name=name) for name in ("n", "_")]
    await shim.apply(project(service("_", host={"NetworkMode": "n"}), name="p", networks=networks))
    assert (engine.names(), engine.networks()) == (["p-_-1"], ["_", "n"])
