"""What a user's container is on a real engine: its account, its capabilities and its host paths."""

import asyncio
import os

import pytest

from gpufleet.common.v1.user_pb2 import Mount, User
from gpufleet.errors import FailedPreconditionError
from gpufleet_shim.runtimes.docker.host_paths import PINS, HostPaths
from tests.support.docker import UIDS
from tests.support.projects import compose
from tests.support.users import add_user, make_homes
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("user-confinement")

STATUS = "grep -E '^(CapBnd|CapEff|NoNewPrivs)' /proc/self/status"


@pytest.fixture
async def homes(fleet, admin, tmp_path, monkeypatch):
    monkeypatch.setattr("gpufleet_shim.projects.rollout.TRIAL_SECONDS", 0.05)
    monkeypatch.setattr("gpufleet_shim.runtimes.docker.watching.LONGEST_RETRY_SECONDS", 0.1)
    monkeypatch.setattr("gpufleet_shim.projects.restarting.FIRST_PAUSE_SECONDS", 0.1)
    await fleet.host("a")
    folder = make_homes(tmp_path)
    await admin.update_user_defaults(User(mounts=[Mount(path=f"{folder}/{{user}}")]), "mounts")
    return folder


@pytest.fixture
def sh(fleet, run, alice):
    """Returns what a script prints, or the refusal. Only a real process can print output."""

    async def invoke(script, *flags, status=0, person=alice):
        command = ("run", *flags, "busybox", "sh", "-c", script)
        done = await (run if status else fleet.run)(*command, status=status, GPUFLEET_TOKEN=person.token)
        return done.stderr if status else done.stdout

    return invoke


def link(path, target):
    path.symlink_to(target)
    os.lchown(path, UIDS["alice"], UIDS["alice"])


def pins(engine):
    return engine.on_host("sh", "-c", f"ls {PINS} 2>/dev/null; true").split()


async def test_without_host_paths_it_loses_only_what_reaches_the_host(homes, sh, admin):
    uid, *rest = (await sh(f"id -u; {STATUS}")).split()
    status, net_raw, mknod, chown = dict(zip(rest[::2], rest[1::2], strict=True)), 1 << 13, 1 << 27, 1
    assert (uid, status["NoNewPrivs:"], int(status["CapBnd:"], 16) & (net_raw | mknod | chown)) == (
        "0",
        "1",
        chown,
    )
    assert "NoNewPrivs:\t0" in await sh(STATUS, person=admin)


async def test_with_a_host_path_it_is_their_account_and_what_it_writes_is_theirs(fleet, homes, sh):
    script = f"echo 1 > /out/checkpoint; touch /cache/x ~/y; id -u; id -G; echo $USER; {STATUS}"
    said = (await sh(script, "--gpu", "1", "-v", f"{homes}/alice/runs/1:/out", "-v", "cache:/cache")).split()
    assert said == [
        "2001",
        "2001",
        "2100",
        "alice",
        "CapEff:",
        "0" * 16,
        "CapBnd:",
        "0" * 16,
        "NoNewPrivs:",
        "1",
    ]
    made = [homes / "alice" / path for path in ("runs", "runs/1", "runs/1/checkpoint")]
    assert [(path.stat().st_uid, path.stat().st_gid) for path in made] == [(2001, 2001)] * 3
    await eventually(lambda: not pins(fleet.engines["a"]))
    assert made[-1].read_text() == "1\n"


async def test_a_volume_that_root_has_filled_becomes_the_accounts_and_no_link_is_followed(homes, sh):
    await sh(f"mkdir /hf/hub; ln -s {homes}/private /hf/hub/link; chown 1000 /hf", "-v", "hf:/hf")
    assert (
        await sh("touch /hf/hub/new; ls /hf/hub", "-v", "hf:/hf", "-v", f"{homes}/alice:/h") == "link\nnew\n"
    )
    assert [(homes / path).stat().st_uid for path in ("private", "private/file")] == [0, 0]


@pytest.mark.parametrize("owned", ["/v", "/v/data"])
async def test_a_failed_deploy_gives_a_volume_back_to_the_service_that_ran(fleet, homes, sh, alice, owned):
    engine, named = fleet.engines["a"], "volumes: {v: }"
    await alice.deploy_project(fleet.project(compose(x="user: '999', volumes: ['v:/v']") + named))
    await sh(f"mkdir -p {owned}; touch {owned}/row; chown -R 999:998 {owned}", "-v", "app_v:/v")
    broken = compose(x=f"entrypoint: nothing, volumes: ['v:/v', '{homes}/alice:/h', /scratch]")
    with pytest.raises(FailedPreconditionError, match=r"What ran before is running again\.$"):
        await alice.deploy_project(fleet.project(broken + named))
    folder = engine.api("GET", "/volumes/app_v")["Mountpoint"] + owned.removeprefix("/v")
    assert engine.on_host("stat", "-c", "%u:%g", folder, f"{folder}/row").split() == ["999:998"] * 2


async def test_a_service_that_gains_a_host_path_is_made_anew_as_the_account(fleet, homes, alice, admin):
    await admin.update_user("alice", User(grants=["cap_add=IPC_LOCK"]), "grants")
    for mounts, user in (("'v:/v'", ""), (f"'v:/v', '{homes}/alice:/h'", "2001:2001")):
        text = (
            compose(x=f"cap_add: [IPC_LOCK], volumes: [{mounts}]", y="volumes: ['v:/v']") + "volumes: {v: }"
        )
        told = str(await alice.deploy_project(fleet.project(text)))
        assert {fleet.engines["a"].inspect(f"app-{name}-1")["Config"]["User"] for name in "xy"} == {user}
        assert ("cap_add has no effect" in told) == bool(user)
    await alice.remove_project("app")
    await eventually(lambda: not pins(fleet.engines["a"]))


async def test_another_user_or_group_is_refused(fleet, homes, sh, alice):
    mount = ("-v", f"{homes}/alice:/h")
    for flags in ("-u 0", "-u root", "-u bob", "-u 2001:0", "--group-add 0", "--group-add docker"):
        assert "runs as your account alice" in await sh("id", *mount, *flags.split(), status=1)
    assert await sh("id -u; id -g", *mount, "-u", "alice:lab", "--group-add", "2100") == "2001\n2100\n"
    for keys, name in (("user: '0'", "'user: 0'"), ("group_add: [disk]", "'group_add: disk'")):
        with pytest.raises(FailedPreconditionError, match=name):
            await alice.deploy_project(fleet.project(compose(x=f"volumes: ['{homes}/alice:/h'], {keys}")))


async def test_an_account_that_is_missing_or_gives_root_is_refused(inventory, homes, sh):
    for account, cause in (
        ("carol", "has no account carol"),
        ("toor", "uid 0"),
        ("dockhand", "Docker's socket"),
    ):
        person = await add_user(inventory, f"as-{account}", account=account, mounts=[Mount(path=str(homes))])
        assert cause in await sh("id", "-v", f"{homes}:/h", status=1, person=person)


async def test_paths_stay_beneath_their_folders(homes, sh, admin, tmp_path):
    home, data = homes / "alice", tmp_path / "data"
    for folder in (data, homes / "alice2", home / "roots"):
        folder.mkdir()
    (data / "set").write_text("samples\n")
    (tmp_path / "by-root").symlink_to("data")
    for name, target in {
        "out": homes / "private",
        "up": "..",
        "data": data,
        "scratch": "/",
        "loop": "loop",
    }.items():
        link(home / name, target)
    granted = [Mount(path=f"{tmp_path}/by-root", read_only=True), Mount(path=f"{home}/scratch")]
    await admin.update_user("alice", User(mounts=granted), "mounts")
    for source, cause in [
        ("/", "is not beneath"),
        (f"{homes}/private", "is not beneath"),
        (f"{homes}/alice2", "is not beneath"),
        (f"{home}/../bob", "is not beneath"),
        (f"{home}/out", "has a link that leads out"),
        (f"{home}/up/private/new", "has a link that leads out"),
        (f"{home}/scratch/etc", "has a link that leads out"),
        (f"{home}/loop", "a link that cannot be followed"),
        (f"{home}/data", "may only read"),
        (f"{home}/roots/new", "alice cannot open or make"),
    ]:
        assert cause in await sh("true", "-v", f"{source}:/m", status=1), source
    assert [path.name for path in (homes / "private").iterdir()] == ["file"]
    data.chmod(0o777)
    assert "No such file" in await sh("true", "-v", f"{data}/typo:/d:ro", status=1)
    assert await sh("cat /d/set /f", "-v", f"{home}/data:/d:ro", "-v", f"{data}/set:/f:ro") == "samples\n" * 2


async def test_a_mount_beneath_a_read_only_folder_is_read_only_and_stays_mounted(fleet, homes, sh):
    engine, inner = fleet.engines["a"], homes / "alice/inner"
    inner.mkdir()
    engine.on_host("sh", "-c", f"mount -t tmpfs none {inner}; mount --make-shared {inner}; touch {inner}/x")
    assert "Read-only" in await sh("! touch /h/inner/y 2>&1", "-v", f"{homes}/alice:/h:ro")
    assert await sh("touch /h/inner/y; ls /h/inner", "-v", f"{homes}/alice:/h") == "x\ny\n"
    await eventually(lambda: not pins(engine))
    assert engine.on_host("ls", inner) == "x\ny\n"


async def test_the_folder_that_was_checked_stays_the_one_that_is_mounted(fleet, homes, alice):
    engine, data = fleet.engines["a"], homes / "alice/data"
    data.mkdir()
    (data / "file").write_text("hers\n")
    text = f"""
        services:
          x: {{image: busybox, command: [sh, -c, 'cat /d/file; sleep 600'], stop_signal: SIGKILL,
              restart: always, network_mode: none, volumes: ['{data}:/d']}}"""

    async def has_printed(times):
        printed = engine.api("GET", "/containers/app-x-1/logs", stdout=1) or b""
        assert b"secret" not in printed
        return printed.count(b"hers") == times

    async def reboot():
        await asyncio.to_thread(lambda: (engine.shut_down(), engine.start()))

    await alice.deploy_project(fleet.project(text))
    await eventually(lambda: has_printed(1))
    data.rename(data.with_name("moved"))
    link(data, homes / "private")
    await fleet.stop("a")
    await asyncio.to_thread(engine.api, "POST", "/containers/app-x-1/restart")
    await eventually(lambda: has_printed(2))

    await fleet.start("a")
    await reboot()
    await fleet.inventory.when("a", lambda host: "leads out" in str(host.info.problems))
    assert (engine.inspect("app-x-1")["State"]["Running"], await has_printed(2)) == (False, True)
    data.unlink()
    data.with_name("moved").rename(data)
    await eventually(lambda: has_printed(3))
    await alice.remove_project("app")
    await eventually(lambda: not pins(engine))


async def test_a_link_that_is_put_there_after_the_check_is_refused(homes, sh, monkeypatch):
    real = HostPaths.pin

    async def swap_and_pin(paths, record):
        link(homes / "alice/data", homes / "private")
        await real(paths, record)

    monkeypatch.setattr(HostPaths, "pin", swap_and_pin)
    assert "leads out" in await sh("cat /d/file", "-v", f"{homes}/alice/data:/d", status=1)


async def test_no_container_that_is_root_meets_one_that_has_host_paths(fleet, homes, alice, sh):
    text = compose(
        binds=f"volumes: ['{homes}/alice:/h', 'v:/v']",
        shares="volumes: ['v:/v']",
        joins="pid: 'service:shares'",
        apart="volumes: ['w:/w']",
    )
    await alice.deploy_project(fleet.project(text + "volumes: {v: , w: }"))
    engine = fleet.engines["a"]
    users = [
        engine.inspect(f"app-{name}-1")["Config"]["User"] for name in ("binds", "shares", "joins", "apart")
    ]
    assert users == ["2001:2001"] * 3 + [""]
    # Docker lists the name that a link gives before the container's own.
    linking = {"Image": "busybox", "HostConfig": {"NetworkMode": "none", "Links": ["app-apart-1"]}}
    engine.api("POST", "/containers/create", linking, name="admins")
    assert "cannot share the volume app_v" in await sh("true", "-v", "app_v:/v", status=1)
    assert "cannot share the volume app_w" in await sh(
        "true", "-v", "app_w:/w", "-v", f"{homes}/alice:/h", status=1
    )
    await sh("true", "-v", "app_w:/w")


async def test_a_shim_that_is_not_root_refuses_host_paths(homes, sh, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert "where the shim runs as root" in await sh("true", "-v", f"{homes}/alice:/h", status=1)
    assert await sh("echo fine") == "fine\n"


async def test_a_granted_setting_works_and_the_rest_still_holds(fleet, homes, sh, run):
    await run("user", "set", "alice", "--grant", "ipc=host", "--grant", "network: host")
    await sh("sleep 600", "-d", "--name", "job", "--ipc", "host", "--network", "host")
    settings = fleet.engines["a"].inspect("job")["HostConfig"]
    assert [settings[key] for key in ("IpcMode", "NetworkMode")] == ["host", "host"]
    assert "no-new-privileges" in settings["SecurityOpt"]
    assert "`pid: host`" in await sh("true", "--pid", "host", status=1)
