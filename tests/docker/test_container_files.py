"""What a container gets of configs and secrets, of other services' volumes, and through links."""

import contextlib
import io
import json
import tarfile

import grpc
import pytest

from gpufleet.common.v1 import project_pb2 as pb
from gpufleet.common.v1.user_pb2 import Mount, Requester, User
from tests.support.containers import project, service
from tests.support.docker import KIND, UIDS
from tests.support.services import refused
from tests.support.users import make_homes

pytestmark = [pytest.mark.xdist_group("docker"), pytest.mark.shim_only]

APP, DATA = "demo-app-1", "demo-data-1"
SECRET = b"hunter2-\xff-hunter2"
ALONE = {"NetworkMode": "none"}


def secret(target="/run/secrets/token", content=SECRET, **fields):
    return [pb.InlineFile(target=target, content=content, **{"mode": 0o444} | fields)]


def inside(engine, container, script):
    body = {"Cmd": ["sh", "-c", script], "AttachStdout": True, "AttachStderr": True, "Tty": True}
    made = engine.api("POST", f"/containers/{container}/exec", body)
    return engine.api("POST", f"/exec/{made['Id']}/start", {"Tty": True}).strip()


@pytest.fixture
def home(tmp_path):
    return make_homes(tmp_path) / "alice"


@pytest.fixture
def alice(home):
    return Requester(user=User(name="alice", mounts=[Mount(path=str(home))]))


async def test_a_secret_is_there_at_the_start_and_nowhere_else(shim, engine, capfd):
    def wanted(**fields):
        script = "cp -p /run/secrets/token /tmp/seen; exec sleep 600"
        return project(
            service(script=script, inline_files=secret(**{"uid": 7, "gid": 8, "mode": 0o440} | fields))
        )

    news = await shim.apply(wanted())
    look = "until [ -s /tmp/seen ]; do sleep 0.1; done; stat -c '%u %g %a' /run/secrets/token; cat /tmp/seen"
    assert inside(engine, APP, look) == b"7 8 440\r\n" + SECRET
    stored = [path.read_bytes() for path in shim.state_dir.rglob("*") if path.is_file()]
    seen = repr([news, await shim.facts(), json.dumps(engine.inspect(APP)), stored, capfd.readouterr()])
    assert "hunter2" not in seen and SECRET.hex() not in seen

    assert (await shim.apply(wanted())).actions == {APP: "keep"}
    assert (await shim.apply(wanted(mode=0o400), validate_only=True)).actions == {APP: "recreate"}
    [step] = (await shim.apply(wanted(content=b"other"))).steps
    assert (step.reason, inside(engine, APP, "cat /run/secrets/token")) == (
        "a config or a secret changed",
        b"other",
    )


async def test_a_file_that_cannot_be_written_leaves_what_runs(shim, engine):
    await shim.apply(project(service()))
    before = engine.inspect(APP)["State"]
    for code, words, fields in (
        ("INVALID_ARGUMENT", "`read_only`", {"inline_files": secret(), "host": {"ReadonlyRootfs": True}}),
        ("INVALID_ARGUMENT", "absolute path", {"inline_files": secret("/run/../../x")}),
        ("INVALID_ARGUMENT", "absolute path", {"inline_files": secret("token")}),
        ("INVALID_ARGUMENT", "mode up to 0777", {"inline_files": secret(mode=0o4755)}),
        ("FAILED_PRECONDITION", "'/bin' cannot be written", {"inline_files": secret("/bin")}),
    ):
        async with refused(code, words):
            await shim.apply(project(service(**fields)))
    assert (engine.names(), engine.inspect(APP)["State"]) == ([APP], before)


async def test_a_users_file_is_their_accounts_and_never_lands_on_the_host(shim, engine, home, alice):
    def wanted(target, bound_at="/home", image="busybox"):
        host = ALONE | {"Binds": [f"{home}:{bound_at}"]}
        return project(service(image=image, host=host, inline_files=secret(target, mode=0o400)))

    await shim.apply(wanted("/run/secrets/token"), requester=alice)
    assert inside(engine, APP, "cat /run/secrets/token") == SECRET

    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        link = tarfile.TarInfo("short")
        link.type, link.linkname = tarfile.SYMTYPE, "/home"
        tar.addfile(link)
    engine.api("POST", "/images/create", archive.getvalue(), fromSrc="-", repo="linked")
    for words, refusable in (
        ("'/home' is a mount", wanted("/home/token")),
        ("'/short' is a link", wanted("/short/token", image="linked")),
        ("'/short' is a link", wanted("/home/token", "/short", image="linked")),
    ):
        # Podman does not show a link that leads nowhere in the image, and writes through none to a mount.
        if KIND == "podman" and "link" in words:
            with contextlib.suppress(grpc.RpcError):
                await shim.apply(refusable, requester=alice)
            continue
        async with refused("PERMISSION_DENIED", words):
            await shim.apply(refusable, requester=alice)
    assert (list(home.iterdir()), engine.names()) == ([], [APP])

    nested = service(host=ALONE | {"Binds": ["rows:/rows", f"{home}:/rows/in"]}, inline_files=secret())
    async with refused("PERMISSION_DENIED", "one mount within another, '/rows'"):
        await shim.apply(project(nested), requester=alice)


async def test_volumes_from_a_service_follow_it_and_keep_their_data(shim, engine):
    def wanted(version, mode=":ro"):
        data = service("data", config={"Volumes": {"/store": {}}, "Env": [f"V={version}"]})
        return project(service(host={"VolumesFrom": [f"service:data{mode}"]}), data)

    await shim.apply(wanted(1))
    inside(engine, DATA, "echo row > /store/table")
    assert b"Read-only" in inside(engine, APP, "touch /store/x")
    engine.api("POST", f"/containers/{DATA}/kill")
    assert (await shim.apply(wanted(1))).actions == {DATA: "start", APP: "keep"}
    news = await shim.apply(wanted(2))
    assert news.steps[1].reason == "it has the volumes of data, which is new"
    assert inside(engine, APP, "cat /store/table") == b"row"
    async with refused("INVALID_ARGUMENT", "service:NAME[:ro]"):
        await shim.apply(wanted(2, ":shared"))
    async with refused("INVALID_ARGUMENT", "not on this host"):
        await shim.apply(project(service(host={"VolumesFrom": ["service:other"]})))
    await shim.remove(volumes=True)
    assert engine.volumes() == []


async def test_a_user_borrows_only_from_their_own_services_and_as_their_account(shim, engine, home, alice):
    async with refused("PERMISSION_DENIED", "volumes_from: theirs"):
        await shim.apply(project(service(host=ALONE | {"VolumesFrom": ["theirs"]})), requester=alice)
    await shim.apply(
        project(
            service("data", host=ALONE | {"Binds": [f"{home}:/home"]}),
            service(host=ALONE | {"VolumesFrom": ["service:data"]}),
            service("last", host=ALONE | {"VolumesFrom": ["service:app:ro"]}),
        ),
        requester=alice,
    )
    inside(engine, APP, "touch /home/mine")
    assert (home / "mine").stat().st_uid == UIDS["alice"]
    assert (
        b"uid=2001" in (said := inside(engine, "demo-last-1", "id; rm -f /home/mine"))
        and b"Read-only" in said
    )
    sources = {mount["Source"] for name in engine.names() for mount in engine.inspect(name)["Mounts"]}
    assert len(sources) == 3, "each has a pin of its own"


async def test_a_link_names_a_service_also_after_that_is_replaced(shim, engine):
    def wanted(target=DATA, **fields):
        endpoints = {"EndpointsConfig": {"net": {"Links": [f"{target}:db"]}}}
        app = service(host={"NetworkMode": "net"}, config={"NetworkingConfig": endpoints})
        data = service("data", host={"NetworkMode": "net"}, **fields)
        return project(app, data, networks=[pb.EngineResource(name="net")])

    alice = Requester(user=User(name="alice"))
    async with refused("PERMISSION_DENIED", "--grant external_links=theirs"):
        await shim.apply(wanted("theirs"), requester=alice)
    notes = (await shim.apply(wanted(), requester=alice)).notes
    assert ("Podman ignores the links of app" in notes) == (KIND == "podman")
    news = await shim.apply(wanted(force_recreate=True), requester=alice)
    assert news.actions == {APP: "keep", DATA: "recreate"}
    address = engine.inspect(DATA)["NetworkSettings"]["Networks"]["net"]["IPAddress"]
    assert (address.encode() in inside(engine, APP, "nslookup -type=a db.")) == (KIND != "podman")


@pytest.mark.parametrize(
    "sharing",
    [{"VolumesFrom": ["service:data"]}, {"Binds": ["rows:/rows"]}, {"IpcMode": "service:data"}],
    ids=["volumes_from", "named", "namespace"],
)
async def test_a_service_deployed_alone_stays_the_accounts_beside_one_with_a_host_path(
    shim, engine, home, alice, sharing
):
    own = ALONE | {"Binds": ["rows:/rows"], "IpcMode": "shareable"}
    data = service("data", host=own, config={"Volumes": {"/store": {}}})
    app = service(host=ALONE | sharing | {"Binds": [f"{home}:/home", *sharing.get("Binds", ())]})
    await shim.apply(project(data, app), requester=alice)
    alone = project(data, disabled_services=["app"])
    assert (await shim.apply(alone, requester=alice)).actions == {DATA: "keep"}
    alone.services[0].force_recreate = True
    notes = (await shim.apply(alone, requester=alice)).notes
    assert engine.inspect(DATA)["Config"]["User"].startswith(f"{UIDS['alice']}:")
    assert (f"{APP} is left as it is" in notes) == ("Binds" not in sharing)


async def test_a_host_path_is_refused_beside_a_root_container_that_borrows_a_volume(shim, home, alice):
    def data(**host):
        return service("data", host=ALONE | host, config={"Volumes": {"/store": {}}})

    await shim.apply(
        project(data(), service(host=ALONE | {"VolumesFrom": ["service:data"]})), requester=alice
    )
    async with refused("FAILED_PRECONDITION", f"with {APP}, as only one of them runs as your account"):
        await shim.apply(project(data(Binds=[f"{home}:/home"]), disabled_services=["app"]), requester=alice)


async def test_services_that_all_borrow_from_each_other_are_planned(shim, home, alice):
    """Each of the 2**38 ways from the last to the first must not be walked."""
    first = service("s0", host=ALONE | {"Binds": [f"{home}:/home"]})
    rest = (
        service(f"s{n}", host=ALONE | {"VolumesFrom": [f"service:s{m}" for m in range(n)]})
        for n in range(1, 40)
    )
    assert len((await shim.apply(project(first, *rest), requester=alice, validate_only=True)).steps) == 40
