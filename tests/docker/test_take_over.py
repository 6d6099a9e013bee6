"""Taking over what the real Docker Compose has started."""

import asyncio
import contextlib
import signal

import grpc
import pytest

import gpufleet_compose
from gpufleet.common.v1.user_pb2 import Requester, User
from gpufleet_rpc import channels
from gpufleet_rpc.addresses import UnixAddress
from tests.support.compose_files import real_compose
from tests.support.containers import Caller
from tests.support.services import refused
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("docker")

DB, WEB = "shop-db-1", "shop-web-1"
FILE = """
name: shop
services:
  db:
    image: busybox
    command: [sh, -c, "for f in /named /anonymous /bound; do echo start >> $$f/log; done; exec sleep 600"]
    restart: always
    stop_grace_period: 0s
    volumes: ["rows:/named", /anonymous, "./bound:/bound"]
    ports: ["8080:80"]
    deploy: {resources: {reservations: {devices: [{capabilities: [gpu], count: all}]}}}
  web:
    image: busybox
    entrypoint: ${PROGRAM:-sleep} 600
    stop_grace_period: 0s
    network_mode: service:db
    depends_on: {db: {condition: "${AFTER:-service_started}"}}
volumes: {rows: }
"""


@pytest.fixture
async def shop(tmp_path, engine):
    """Returns a function that loads the file of a project which Compose runs."""
    folder = tmp_path / "shop"
    folder.mkdir()
    (folder / "compose.yaml").write_text(FILE)

    def load(where=folder, **environment):
        loaded = gpufleet_compose.load([where / "compose.yaml"], environment=environment, portable=True)
        return loaded.project

    load.folder = folder
    load.compose = lambda *words: asyncio.to_thread(
        real_compose, folder, *words, environment=engine.environment
    )
    await load.compose("up", "--detach", "--pull=never")
    await eventually(lambda: starts(engine) == [1, 1, 1])
    return load


def starts(engine):
    """How often the database has started, as each of its three folders says."""
    logs = [f"{mount['Source']}/log" for mount in engine.inspect(DB)["Mounts"]]
    return [engine.on_host("sh", "-c", f"cat {log}; true").count("start") for log in logs]


def running(engine):
    found = map(engine.inspect, engine.names())
    return {one["Id"]: (one["State"]["Running"], one["HostConfig"]["RestartPolicy"]) for one in found}


async def test_its_containers_are_replaced_and_all_its_data_is_kept(start_shim, host, engine, shop, tmp_path):
    shim = await start_shim(host, engine.url)
    ids, before, volumes = await shim.gpu_ids(), running(engine), engine.volumes()
    network = engine.api("GET", "/networks/shop_default")["Id"]
    await shim.until_facts(lambda facts: facts.usage.compose_projects == ["shop"])
    async with refused("ALREADY_EXISTS", "`gpufleet deploy --take-over`"):
        await shim.apply(shop(), validate_only=True)
    async with refused("PERMISSION_DENIED", "Only an admin"):
        await shim.apply(shop(), take_over=True, requester=Requester(user=User(name="alice")))

    laptop = tmp_path / "laptop"
    laptop.mkdir()
    (laptop / "compose.yaml").write_text(FILE)
    plan = await shim.apply(shop(laptop), take_over=True, validate_only=True)
    assert [step.reason for step in plan.steps] == [
        f"it replaces Docker Compose's {name}" for name in (DB, WEB)
    ]
    assert ("shop_rows" in plan.notes, running(engine)) == (True, before)

    done = await shim.apply(shop(laptop), take_over=True)
    assert (done.actions, engine.names()) == ({DB: "recreate", WEB: "recreate"}, [DB, WEB])
    assert (running(engine).keys() & before.keys(), engine.volumes()) == (set(), volumes)
    assert engine.api("GET", "/networks/shop_default")["Id"] == network
    await eventually(lambda: starts(engine) == [2, 2, 2])
    await shim.until_holders({one: ["shop"] for one in ids})
    await shim.stop()

    shim = await start_shim(host, engine.url)
    assert (await shim.apply(shop(laptop))).actions == {DB: "keep", WEB: "keep"}
    usage = (await shim.facts()).usage
    assert ([(one.name, one.project) for one in usage.volumes], usage.compose_projects) == (
        [("shop_rows", "shop")],
        [],
    )
    await shim.remove("shop", volumes=True)
    assert (engine.names(), engine.volumes(), engine.networks()) == ([], [], [])
    assert (shop.folder / "bound/log").read_text() == "start\n" * 2


async def test_a_failure_or_a_crash_puts_composes_containers_back(shell, host, engine, shop):
    @contextlib.asynccontextmanager
    async def shim_process():
        process = shell.shim(host.root, "--docker-host", engine.url)
        process.wait_for("host detected")
        async with channels.connect(UnixAddress(shell.folder / "shim-root/shim.sock")) as channel:
            yield Caller(channel)
        process.stop(signal.SIGKILL)

    before, volumes = running(engine), engine.volumes()
    async with shim_process() as shim:
        async with refused("FAILED_PRECONDITION", "What ran before is running again"):
            await shim.apply(shop(PROGRAM="nothing"), take_over=True)
        assert (running(engine), engine.volumes()) == (before, volumes)
        call = shim.start_apply(shop(AFTER="service_completed_successfully"), take_over=True)
        with contextlib.suppress(grpc.RpcError):
            while "Waiting" not in (await call.read()).progress.note:
                pass
    assert len(engine.names()) == 4
    async with shim_process() as shim:
        await shim.until_holders({one: [DB] for one in await shim.gpu_ids()})
        await eventually(lambda: len(engine.names()) == 2 and running(engine) == before)
        await shim.remove("shop", volumes=True)
        usage = (await shim.facts()).usage
    assert (running(engine), engine.volumes()) == (before, volumes)
    assert (list(usage.volumes), usage.compose_projects) == ([], ["shop"])
    assert engine.api("GET", f"/containers/{WEB}/top")["Processes"]


async def test_the_volumes_that_compose_down_has_left(shim, engine, shop):
    await shop.compose("down")
    await shim.until_facts(lambda facts: facts.usage.compose_projects == ["shop"])
    async with refused("ALREADY_EXISTS", "volume shop_rows. Docker Compose made it"):
        await shim.apply(shop(), is_origin=True)
    await shim.apply(shop(), is_origin=True, take_over=True)
    await eventually(lambda: sorted(starts(engine)) == [1, 2, 2])
    await shim.remove("shop")
    assert (await shim.apply(shop(), is_origin=True, validate_only=True)).actions == {
        DB: "create",
        WEB: "create",
    }
