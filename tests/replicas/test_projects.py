import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpufleet_rpc import errors
from tests.support.projects import Rig, compose, engines, fleet  # noqa: F401
from tests.support.replicas import shows
from tests.support.waiting import eventually


async def test_replicas_take_turns_and_one_breaks_off_the_others_deploy(fleet, other):  # noqa: F811
    await fleet.host("a")
    await shows(other, "a")
    there = Rig(fleet.services, fleet.shell, fleet.engines)
    there.use(other)
    text = compose(x="gpus: all", y="depends_on: {x: {condition: service_completed_successfully}}")
    deploying = asyncio.ensure_future(fleet.deploy(text))
    await eventually(fleet.engines["a"].names)

    def first_reply():
        with there.client() as client:
            return next(client.deploy_project(fleet.project(text)))

    assert (await asyncio.to_thread(first_reply)).progress.note == "Waiting for another change to app."
    await there.call("remove_project", "app")
    with pytest.raises(errors.FailedPreconditionError, match="broken off"):
        await deploying
    await eventually(fleet.is_empty)


async def test_a_burst_of_every_kind_across_two_replicas_takes_every_idle_gpu(fleet, other):  # noqa: F811
    # The callers would otherwise use up the threads that the inventories in this process need.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(32))
    for name in "ab":
        await fleet.host(name, gpus=3)
    await shows(other, "ab")
    there = Rig(fleet.services, fleet.shell, fleet.engines)
    there.use(other)

    def named(name):
        project = fleet.project(compose(x="x-gpu: '1', network_mode: none"))
        project.name = name
        return project

    await asyncio.gather(
        *(rig.call("allocate", "1") for rig in (fleet, there)),
        *(
            rig.call("run_container", named(name), detach=True)
            for rig, name in ((fleet, "r1"), (there, "r2"))
        ),
        *(rig.call("deploy_project", named(name)) for rig, name in ((fleet, "d1"), (there, "d2"))),
    )

    async def all_are_held():
        return [len(await rig.held()) for rig in (fleet, there)] == [6, 6]

    await eventually(all_are_held)
    assert all(len(use.holders) == 1 for host in await other.instances() for use in host.usage.accelerators)
