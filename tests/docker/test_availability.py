"""Ports and devices that a host cannot give are refused in the plan."""

import asyncio

import grpc
import pytest

from gpufleet.common.v1 import project_pb2 as pb
from gpufleet_shim.runtimes.ports import Port
from tests.support.containers import project, service
from tests.support.docker import BUSYBOX
from tests.support.services import refused
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("docker"), pytest.mark.shim_only]

APP = "demo-app-1"


def publishing(port, address="", exposed="80/tcp", network="net"):
    bindings = {exposed: [{"HostIp": address, "HostPort": str(port)}]}
    return {
        "host": {"NetworkMode": network, "PortBindings": bindings},
        "config": {"ExposedPorts": {exposed: {}}},
    }


def web(*port, name="demo", exposed="80/tcp", **fields):
    app = service(**publishing(*port, exposed=exposed, network=f"{name}_net"), **fields)
    return project(app, name=name, networks=[pb.EngineResource(name=f"{name}_net")])


def start_by_hand(engine, name, command, host, config=None):
    body = {"Image": BUSYBOX, "Cmd": command.split(), "HostConfig": host} | (config or {})
    engine.api("POST", "/containers/create", body, name=name)
    engine.api("POST", f"/containers/{name}/start")


async def test_ports_are_reported_while_it_runs_and_are_free_for_its_successor(shim, engine):
    [step] = (await shim.apply(web(8080))).steps
    assert [(one.host_ip, one.published, one.target, one.protocol) for one in step.container.ports] == [
        ("", 8080, 80, "tcp")
    ]
    async with refused("RESOURCE_EXHAUSTED", f"port 8080/tcp, which is in use by the container {APP}"):
        await shim.apply(web(8080, "127.0.0.1", name="other"), validate_only=True)
    for free in (web(8080, name="other", exposed="80/udp"), web("8080-8081", name="other")):
        assert (await shim.apply(free, validate_only=True)).steps

    assert (await shim.apply(web(8080))).actions == {APP: "keep"}
    assert (await shim.apply(web(8080, force_recreate=True))).actions == {APP: "recreate"}
    [chosen] = (await shim.apply(web(""))).steps[0].container.ports
    assert str(chosen.published) == engine.inspect(APP)["NetworkSettings"]["Ports"]["80/tcp"][0]["HostPort"]
    engine.api("POST", f"/containers/{APP}/kill")
    await shim.until_facts(lambda facts: not facts.usage.containers[0].ports)


async def test_a_port_of_someone_elses_container_or_process_or_of_a_second_replica(shim, engine):
    engine.api("POST", "/networks/create", {"Name": "net"})
    start_by_hand(engine, "theirs", "sleep 600", **publishing(8081))
    start_by_hand(engine, "server", "httpd -f -p 8082", {"NetworkMode": "host"})

    async def refusal(wanted):
        try:
            await shim.apply(wanted, validate_only=True)
        except grpc.aio.AioRpcError as error:
            return error.details()

    assert "8081/tcp, which is in use by the container theirs" in await refusal(web(8081))
    assert "8082/tcp, which is in use by a process" in await eventually(lambda: refusal(web(8082)))
    assert "port 8081-8082/tcp" in await refusal(web("8081-8082"))
    assert f"in use by {APP}" in await refusal(web(8083, replicas=[1, 2]))
    async with refused("RESOURCE_EXHAUSTED", "8082"):
        await shim.run_project(web(8082))
    assert (engine.names(), engine.networks()) == (["server", "theirs"], ["net"])


async def test_of_many_who_want_one_port_at_once_the_others_may_go_elsewhere(shim, engine):
    calls = (shim.apply(web(8080, name=f"p{number}")) for number in range(3))
    failures = [
        one for one in await asyncio.gather(*calls, return_exceptions=True) if isinstance(one, Exception)
    ]
    assert [one.code().name for one in failures] == ["RESOURCE_EXHAUSTED"] * 2
    assert len(engine.names()) == 1


@pytest.mark.parametrize(
    ("one", "other", "collide"),
    [
        ("", "::1", True),
        ("0.0.0.0", "127.0.0.1", True),
        ("127.0.0.1", "127.0.0.2", False),
        ("0.0.0.0", "::1", False),
        ("::1", "0::1", True),
    ],
)
def test_which_addresses_collide(one, other, collide):
    ports = Port(one, 80, "tcp"), Port(other, 80, "tcp")
    assert (ports[0].collides_with(ports[1]), ports[1].collides_with(ports[0])) == (collide, collide)


async def test_a_device_is_looked_for_where_the_engine_runs(shim, host, engine):
    def wanting(path):
        device = {"PathOnHost": path, "PathInContainer": "/dev/coral", "CgroupPermissions": "rwm"}
        return project(service(host={"Devices": [device]}))

    host.write("dev/apex_0")
    async with refused("RESOURCE_EXHAUSTED", "app needs the device '/dev/apex_0', which this host lacks"):
        await shim.apply(wanting("/dev/apex_0"), validate_only=True)
    # The engine has a /run of its own.
    engine.on_host("ln", "-sf", "/dev/null", "/run/only-there")
    assert (await shim.apply(wanting("/run/only-there"))).actions == {APP: "create"}


@pytest.mark.parametrize("bindings", [{"80/tcp": "80"}, {"80/tcp": [{"HostPort": 80}]}, ["80"]])
async def test_bindings_of_the_wrong_type(shim, bindings):
    async with refused("INVALID_ARGUMENT", "PortBindings"):
        await shim.apply(project(service(host={"PortBindings": bindings})))


async def test_prepare_only_refuses_what_a_deploy_would_and_changes_nothing(shim, engine):
    await shim.apply(project(service(gpus=1)), prepare_only=True)
    assert (engine.names(), await shim.holders()) == ([], {})
    async with refused("FAILED_PRECONDITION", "Cannot pull"):
        await shim.apply(project(service(image="localhost:1/absent")), prepare_only=True)
