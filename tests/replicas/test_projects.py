import asyncio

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
