"""On the real engine."""

import pytest

from tests.support.projects import compose, engines, fleet

__all__ = ["engines", "fleet"]

pytestmark = pytest.mark.xdist_group("docker")


async def test_a_project_takes_and_returns_gpus_and_its_environment_stays_out(fleet, story, run):
    await fleet.host("a")
    await fleet.deploy(compose(x="x-gpu: '2', environment: {PASSWORD: hunter-2}"))
    taken = await story.until("gpus_taken")
    await run("down", "app", "-y")
    returned = await story.until("gpus_returned")
    for event in (taken, returned):
        assert (event.project, len(event.accelerators), event.actor.token_name) == ("app", 2, "admin")
    assert len(await story.events("gpus_taken", "gpus_returned")) == 2
    assert "hunter-2" not in str(await story.events())
