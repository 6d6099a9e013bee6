"""A fleet that a real release stored goes on whole when the inventory, and then the shims, are upgraded."""

import pytest

from gpufleet.client import Client
from tests.support.releases import CURRENT
from tests.support.stored_fleet import holds_all_of
from tests.support.waiting import until

pytestmark = [pytest.mark.xdist_group("upgrading"), pytest.mark.own_database]

HELD = ("allocate", "--gpu", "2", "--owner", "ada", "--request-id", "held")
RELEASED = ("allocate", "--gpu", "1", "--owner", "bob", "--request-id", "released")
# Its log counts how often it has started on this volume.
PROJECT = """
services:
  db:
    image: busybox
    command: [sh, -c, 'echo >> /data/starts; wc -l < /data/starts; sleep 600']
    stop_signal: SIGKILL
    volumes: ['data:/data']
    x-gpu: '1'
    {machines}
volumes: {{data: }}
"""
# The same project is down on each host, so a choice that ignores the volumes is wrong for one of them.
DOWN = {"down-a": "a", "down-b": "b"}


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request):
    return request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None


def deploy(fleet, name, *flags, host=None, **options):
    file = fleet.shell.folder / "compose.yaml"
    file.write_text(PROJECT.format(machines=f"x-machines: [{host}]" if host else ""))
    return fleet.run("deploy", "-p", name, "-y", *flags, **options)


def until_started(fleet, name, times):
    until(lambda: fleet.run("logs", name).stdout.split() == [str(times)])


def lists(fleet):
    tokens = fleet.json("token", "list")["tokens"]
    hosts = fleet.json("fleet")["instances"]
    return {
        "hosts": [{field: host[field] for field in ("id", "name", "shim_id", "usage")} for host in hosts],
        "allocations": fleet.json("allocations")["allocations"],
        "containers": fleet.containers(),
        "tokens": tokens,
    }


class Stored:
    """Fills a fleet, and keeps what the release answered."""

    def __init__(self, fleet):
        self.held, self.released = fleet.json(*HELD), fleet.json(*RELEASED)
        fleet.run("release", self.released["id"])
        for name, host in DOWN.items():
            deploy(fleet, name, host=host)
            until_started(fleet, name, 1)
            fleet.run("down", name, "-y")
        deploy(fleet, "running")
        fleet.run("host", "cordon", "b", "--gpu", "7", "--reason", "fans")
        self.reader, self.revoked = (
            fleet.run("token", "create", name).stdout.strip() for name in ("reader", "gone")
        )
        fleet.run("token", "revoke", "gone")
        until(lambda: "cordoned" in [event["kind"] for event in fleet.events()])
        self.lists, self.events = lists(fleet), fleet.events()
        self.container = self.lists["containers"]["running-db-1"]
        assert self.lists["allocations"] == [self.held]


def assert_is_listed(fleet, stored):
    until(lambda: holds_all_of(lists(fleet), stored.lists))
    events = {event["id"]: event for event in fleet.events()}
    assert holds_all_of(events, {event["id"]: event for event in stored.events})
    assert "H100" in fleet.run("fleet", GPUFLEET_TOKEN=stored.reader).stdout
    assert "may only read" in fleet.run(*HELD, GPUFLEET_TOKEN=stored.reader, status=1).stderr
    assert "token" in fleet.run("fleet", GPUFLEET_TOKEN=stored.revoked, status=1).stderr


def assert_goes_on(fleet, stored, starts):
    assert holds_all_of(fleet.json(*HELD), stored.held)
    with Client(
        fleet.shell.environment["GPUFLEET_SERVER"], token="", state_dir=fleet.shell.state_dir
    ) as client:
        repeated = client.allocate("1", owner="bob", request_id="released")
    assert (repeated.id, repeated.ended) == (stored.released["id"], True)
    for gpu in (stored.held["accelerator_ids"][0], stored.container["accelerator_ids"][0]):
        fleet.run("allocate", "--gpu-id", gpu, status=1)
    assert "cordoned" in fleet.run("allocate", "--host", "b", "--gpu-id", "7", status=1).stderr

    assert deploy(fleet, "running").stdout == "running is up to date.\n"
    assert fleet.engines[stored.container["instance"]].inspect("running-db-1")["Id"] == stored.container["id"]
    until_started(fleet, "running", 1)
    for name, host in DOWN.items():
        deploy(fleet, name)
        assert f"{name}-db-1" in fleet.engines[host].names()
        until_started(fleet, name, starts)
        fleet.run("down", name, "-y")


def assert_is_the_admins(fleet, stored):
    """Not even a user with the name on its label may touch it."""
    ada = {"GPUFLEET_TOKEN": fleet.json("user", "add", "ada")["token"], "status": 1}
    [held] = fleet.json("allocations")["allocations"]
    assert (held["owner"], held["user"]) == ("ada", "")
    container = fleet.containers()["running-db-1"]
    assert (container["owner"], container["user"]) == (stored.container["owner"], "")
    for command in (f"release {held['id']}", "logs running", "down running -y", "down down-a -y --volumes"):
        assert "an admin" in fleet.run(*command.split(), **ada).stderr
    assert "an admin" in deploy(fleet, "down-b", **ada).stderr
    assert held["id"] in fleet.run("user", "rm", "ada").stdout


def test_what_a_release_stored_opens_whole(fleet, old):
    fleet.cli = old
    fleet.start_inventory(old)
    fleet.add_host("a", old, gpus=8, joins=True)
    fleet.add_host("b", old, gpus=8)
    stored = Stored(fleet)

    # With the shims down, the new inventory has nothing but the database to answer from.
    for name in ("inventory", "a", "b"):
        fleet.stop(name)
    fleet.cli = CURRENT
    fleet.start_inventory(CURRENT)
    assert_is_listed(fleet, stored)
    fleet.start_shim("a", old)
    fleet.until_status("a", "ONLINE")
    deploy(fleet, "down-b", status=1)
    assert "down-b_data" not in fleet.engines["a"].volumes()

    for starts, release in enumerate((old, CURRENT), 2):
        for name in "ab":
            if name in fleet.services:
                fleet.stop(name)
            fleet.until_status(name, "UNREACHABLE")
            fleet.start_shim(name, release)
        for name in "ab":
            fleet.until_status(name, "ONLINE")
        assert_is_listed(fleet, stored)
        assert_is_the_admins(fleet, stored)
        assert_goes_on(fleet, stored, starts)

    fleet.run("release", stored.held["id"])
    fleet.run("host", "uncordon", "b", "--gpu", "7")
    for name in ("running", *DOWN):
        fleet.run("down", name, "-y", "--volumes")
    until(lambda: len(fleet.json("offer", "--gpu", "8")["offers"]) == 2)
    assert [(fleet.engines[name].names(), fleet.engines[name].volumes()) for name in "ab"] == [([], [])] * 2
    assert not list(fleet.shell.folder.rglob("*.damaged-*"))
