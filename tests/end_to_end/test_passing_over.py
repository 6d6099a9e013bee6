"""Hosts that lack a device or a port, with real engines."""

import asyncio

from gpufleet_compose import load
from tests.support.projects import compose
from tests.support.projects import engines as engines
from tests.support.projects import fleet as fleet


async def test_the_one_host_that_has_a_device_is_found_behind_dozens(fleet):
    await fleet.host("a", gpus=0)
    for number in range(24):
        await fleet.host(f"b{number}", gpus=0, docker_host=fleet.engines["a"].url)
    await fleet.host("last", gpus=0)
    # Each engine has a /run of its own.
    fleet.engines["last"].on_host("mknod", "/run/apex_0", "c", "1", "3")
    [plan] = [one.plan for one in await fleet.deploy(compose(x="devices: [/run/apex_0]")) if one.plan.id]
    assert await fleet.places() == {"app-x-1": "last"}
    assert plan.notes[0].startswith("a, b0, b1 and 22 more are passed over.")
    await fleet.run("run", "-d", "--name", "one", "--device", "/run/apex_0", "busybox", "true")
    assert (await fleet.places())["one"] == "last"


async def test_projects_that_publish_one_port_at_once_get_a_host_each(fleet):
    for name in ("a", "last"):
        await fleet.host(name, gpus=0)
    path = fleet.file(compose(x="ports: ['8080:80']"))
    projects = [load([path], project_name=f"app{number}").project for number in range(3)]
    calls = (fleet.call("deploy_project", project) for project in projects)
    [failure] = [
        one for one in await asyncio.gather(*calls, return_exceptions=True) if not isinstance(one, list)
    ]
    assert "Port 8080 of a is taken by app" in str(failure)
    assert sorted((await fleet.places()).values()) == ["a", "last"]
    assert (await fleet.run("ps")).stdout.count("8080->80") == 2
