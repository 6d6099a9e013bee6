"""`gpufleet user` and `token`, and what they refuse."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.common.v1.user_pb2 import Mount, User
from gpufleet.errors import InvalidArgumentError
from gpufleet_inventory.auth import users
from tests.support.users import Person


async def data(run, *arguments, **variables):
    return json.loads((await run(*arguments, "-o", "json", **variables)).stdout)


async def test_own_settings_combine_with_the_defaults_and_outlast_a_restart(services, inventory, run, db):
    await run("user", "defaults", "--max-gpus", "2", "--max-time", "24h", "--mount", "/home/{account}/")
    flags = ("--account", "asmith", "--max-gpus", "4", "--shares", "3", "--mount", "/data/{user}:ro")
    added = await data(run, "user", "add", "alice", *flags, "--grant", "ipc: host")
    assert (added.keys(), added["user"]["max_gpus"]) == ({"user", "token", "login"}, 4)
    assert added["token"] not in repr(db.contents())
    await inventory.stop()
    await services.inventory(inventory.address)

    async def whoami():
        shown = (await run("whoami", GPUFLEET_TOKEN=added["token"])).stdout
        return dict(map(str.strip, line.split("  ", 1)) for line in shown.splitlines())

    assert await whoami() == {
        "User": "alice",
        "Token": "alice",
        "Role": "user",
        "GPUs held": "0",
        "Max GPUs": "4",
        "Max time": "1d",
        "Shares": "3",
        "Account": "asmith",
        "Grants": "ipc=host",
        "Mounts": "/home/asmith /data/alice:ro",
    }
    await run("user", "set", "alice", "--max-gpus", "default", "--max-time", "unlimited", "--mount", "none")
    now = await whoami()
    assert (now["Max GPUs"], now["Max time"], now["Mounts"], now["Grants"]) == (
        "2",
        "unlimited",
        "/home/asmith",
        "ipc=host",
    )
    await run("user", "set", "alice", "--max-gpus", "unlimited")
    assert (await whoami())["Max GPUs"] == "unlimited"
    assert [line.split() for line in (await run("user", "list")).stdout.splitlines()[1:]] == [
        ["alice", "asmith", "0", "unlimited", "unlimited", "-", "ipc=host"],
        ["(defaults)", "-", "-", "2", "1d", "/home/{account}", "-"],
    ]


async def test_appending_keeps_the_mounts_and_grants_that_are_there(run):
    await run("user", "add", "alice")
    for command in (("user", "set", "alice"), ("user", "defaults")):
        await run(*command, "--mount", "/a", "--mount", "/b", "--grant", "ipc=host")
        more = ("--mount", "/b/:ro", "--mount", "/c", "--grant", "uts", "--grant", "ipc: host")
        now = await data(run, *command, "--append", *more)
        assert [tuple(each.values()) for each in now["mounts"]] == [
            ("/a", False),
            ("/b", True),
            ("/c", False),
        ]
        assert now["grants"] == ["ipc=host", "uts"]
        assert (await data(run, *command, "--grant", "pid"))["grants"] == ["pid"]
        assert (
            "cannot go with --append" in (await run(*command, "--append", "--grant", "none", status=2)).stderr
        )


async def test_a_user_has_several_tokens_with_an_expiry(inventory, run):
    await run("token", "create", "alice")
    await run("user", "add", "alice", "--expires", "90d")
    second = await data(run, "token", "create", "laptop", "--user", "alice", "--expires", "1h")
    assert (await Person(inventory, second["secret"]).who_am_i()).user.name == "alice"
    listed = [line.split() for line in (await run("token", "list")).stdout.splitlines()[1:]]
    assert [(row[0], row[1], row[3], row[-1]) for row in listed] == [
        ("admin", "admin", "-", "never"),
        ("alice", "read", "-", "never"),
        ("alice-2", "user", "alice", "UTC"),
        ("laptop", "user", "alice", "UTC"),
    ]
    assert "Role   admin" in (await run("whoami")).stdout
    assert "only read" in (await run("whoami", GPUFLEET_STATE_DIR="/nowhere")).stdout


async def test_bad_input_names_its_cause_and_changes_nothing(run):
    await run("user", "add", "alice")
    before = await data(run, "user", "list"), await data(run, "token", "list")
    for command, status, words in [
        ("user add alice", 1, "A user named alice already exists"),
        ("user add Alice", 1, "A user named alice already exists"),
        ("user add bob --max-time 24", 2, "'--max-time': '24' is not a length of time"),
        ("user add bob --shares 0", 2, "'--shares': 0 is not in the range"),
        ("token create t --address lab:1", 2, "Add --user"),
        ("user add admin", 2, "cannot be named admin"),
        ("user add ../x", 2, "not a valid user name"),
        (f"user add {'x' * 65}", 2, "up to 64"),
        ("user add bob --account a/b", 2, "not the name of a Unix account"),
        ("user add bob --mount data", 2, "absolute path"),
        ("user add bob --mount /home/{name}", 2, "no other braces"),
        ("user add bob --mount /home/../etc", 2, "`..`"),
        ("user add bob --mount /a:/b", 2, "colon"),
        ("user add bob --grant root", 2, "cannot be granted"),
        ("user add bob --grant privileged=false", 2, "takes no value"),
        ("user add bob --max-gpus -1", 2, "Write a number"),
        ("user add bob --max-time soon", 2, "not a length of time"),
        ("user add bob --expires 999999w", 2, "at most ten years"),
        ("user set alice --max-time 999999w", 2, "at most ten years"),
        ("user set alice", 2, "Say what to change"),
        ("user set bob --max-gpus 1", 1, "no user named 'bob'"),
        ("user rm bob", 1, "no user named 'bob'"),
        ("token create t --user bob", 1, "no user named 'bob'"),
        ("token create t --user alice --role admin", 2, "no other role"),
    ]:
        assert words in (await run(*command.split(), status=status)).stderr, command
    assert (await data(run, "user", "list"), await data(run, "token", "list")) == before


async def test_users_are_managed_as_json_too(services, inventory):
    http, admin = (await services.gateway(inventory.address)).http, dict(inventory.admin)
    body = {"user": {"name": "alice", "max_time": "60s"}, "secret_sha256": "a" * 64, "request_id": "once"}
    first, again = [(await http.post("/v1/users", json=body, headers=admin)).json() for _ in range(2)]
    assert (first, first["token"]["user"], first["token"]["secret_sha256"]) == (again, "alice", "")
    change = {"user": {"max_gpus": 0, "shares": 9}, "fields": ["max_gpus"]}
    changed = (await http.post("/v1/users/alice:update", json=change, headers=admin)).json()
    assert (changed["max_gpus"], changed["max_time"], "shares" in changed) == (0, "60s", False)
    for path, field in (("/v1/users/alice:update", "name"), ("/v1/users:updateDefaults", "account")):
        assert "cannot be set" in (await http.post(path, json={"fields": [field]}, headers=admin)).text


@given(st.text("/{}.:a userc\n", max_size=20), st.text("ipc=:_ host\x1b", max_size=12))
def test_any_mount_and_grant_is_refused_or_kept_in_one_spelling(path, grant):
    for values in (User(mounts=[Mount(path=path)]), User(grants=[grant])):
        try:
            kept = users.updated(User(name="a"), values)
        except InvalidArgumentError:
            continue
        assert users.updated(User(name="a"), kept) == kept
        assert all(mount.path.startswith("/") and ".." not in mount.path.split("/") for mount in kept.mounts)


@pytest.mark.parametrize(
    ("own", "default", "limit"), [(None, None, None), (None, 0, 0), (3, 1, 3), (-1, 1, None)]
)
def test_a_users_own_limit_wins(own, default, limit):
    user = users.in_effect("a", {"a": User(max_gpus=own), users.DEFAULTS: User(max_gpus=default)})
    assert (user.max_gpus if user.HasField("max_gpus") else None) == limit
