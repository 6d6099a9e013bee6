"""The queue in a fleet of which a part is of a release that has none."""

import pytest

from tests.support.releases import CURRENT
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("jobs-of-releases")

IN_A_CONTAINER = ("--gpu", "1", "--image", "busybox", "--", "echo", "hi")
AS_A_PROCESS = ("--gpu", "1", "--", "echo", "hi")


def test_a_released_shim_gets_no_job_until_it_is_upgraded(fleet, old):
    fleet.start_inventory(CURRENT)
    fleet.add_host("old", old, gpus=4)
    for work in (IN_A_CONTAINER, AS_A_PROCESS):
        refusal = fleet.run("submit", *work, status=1).stderr
        assert "The shim on old is too old for this. Upgrade gpufleet there" in refusal

    # It does not even get those that wait for the only other host.
    fleet.add_host("new", CURRENT, gpus=1)
    fleet.run("submit", "--array", "1-3", *IN_A_CONTAINER)
    assert "too old" in fleet.run("submit", "--host", "old", *IN_A_CONTAINER, status=1).stderr
    attached = fleet.run(
        "run", "--host", "old", "--gpu", "4", "busybox", "sh", "-c", "echo hi; exit 7", status=7
    )
    assert (attached.stdout, attached.stderr) == ("hi\n", "")
    fleet.run("wait", "job@1")
    assert [job["instances"] for job in fleet.json("jobs", "--all")["jobs"]] == [["new"]] * 3

    fleet.start_shim("old", CURRENT)
    until(lambda: "jobs" in fleet.json("host", "show", "old")["info"]["capabilities"])
    assert fleet.run("submit", "--wait", "--host", "old", *IN_A_CONTAINER).stdout == "hi\n"


def test_a_released_inventory_says_that_it_has_no_queue(fleet, old):
    fleet.start_inventory(old)
    fleet.add_host("a", CURRENT, gpus=1)
    for command in (
        ("submit", *IN_A_CONTAINER),
        ("jobs",),
        ("job", "show", "1"),
        ("wait", "1"),
        ("cancel", "1"),
    ):
        assert "too old" in fleet.run(*command, status=1).stderr
