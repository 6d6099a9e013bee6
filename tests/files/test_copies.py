"""A host's copies of local binds. The tests write into them as a container would."""

import asyncio
import contextlib
import errno
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from gpufleet._project_files import ProjectFiles
from gpufleet.common.v1.user_pb2 import User
from gpufleet_files import sending, writing
from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError, UnavailableError
from gpufleet_shim.runtimes.docker import engine_config, sent_binds
from gpufleet_shim.runtimes.docker.host_paths import Account
from gpufleet_shim.runtimes.docker.sent_binds import SentBinds
from gpufleet_shim.uploads.changes import Change
from gpufleet_shim.uploads.store import UploadStore
from tests.support import needs
from tests.support.containers import project, service
from tests.support.folders import Link, make, read


class Rig:
    def __init__(self, folder):
        self.laptop, self.state = make(folder / "laptop", {}), make(folder / "state", {})
        self.restart()

    def restart(self):
        self.store = UploadStore(self.state / "uploads")
        self.binds = SentBinds(self.state, self.store, "")

    async def plan(self, *names, user=None, volumes=()):
        sources = {name: str(self.laptop / name) for name in names}
        mounts = [f"{source}:/{index}:rw" for index, source in enumerate(sources.values())]
        local = [{"name": name, "source": source} for name, source in sources.items()]
        self.files = ProjectFiles(project(service(host={"Binds": [*mounts, *volumes]}, local_binds=local)))
        planned = await self.binds.plan(self.files.project, user)
        binds = engine_config.config_of(planned.project.services[0])["HostConfig"]["Binds"]
        self.mounts = {bind.split(":")[1]: Path(bind.split(":")[0]) for bind in binds}
        return planned

    async def apply(self, *names, user=None, account=None, volumes=()):
        planned, self.notes = await self.plan(*names, user=user, volumes=volumes), ""
        for upload in planned.wanted:
            await self._upload(user.name if user else "", self.files.source_of(upload).snapshot)
        await self.binds.apply(planned, account, self)
        return self.mounts["/0"]

    async def deploy(self, *names, **options):
        place = await self.apply(*names, **options)
        assert await self.binds.commit("demo") == []
        return place

    def send(self, progress):
        self.notes += progress.note

    async def _upload(self, user, snapshot):
        listed, answers = snapshot.manifest, []

        async def data():
            yield listed.data
            for block in snapshot.read(sending.wanted_of(listed, answers[-1].wanted_blocks)):
                yield block

        async for answer in self.store.receive(user, listed.id, len(listed.data), data()):
            answers.append(answer)


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


async def test_nothing_is_wanted_again_even_after_the_uploads_have_expired(rig):
    make(rig.laptop, {"conf/a": "12345"})
    planned = await rig.plan("./conf", "./cache")
    assert planned.notes == [
        f"./conf (1 file, 5 B) is sent to {rig.mounts['/0']}.",
        f"./cache does not exist, so it is made in {rig.mounts['/1']} and kept.",
    ]
    assert read(rig.state) == {}
    await rig.deploy("./conf", "./cache")
    shutil.rmtree(rig.state / "uploads")
    rig.restart()
    planned = await rig.plan("./conf", "./cache")
    assert (planned.changes, planned.wanted) == (False, [])
    assert rig.binds.kept() == [("demo", "", "./conf"), ("demo", "", "./cache")]


async def test_what_a_container_wrote_is_never_overwritten_or_deleted(rig):
    make(rig.laptop, dict.fromkeys(["edited", "both", "removed", "kept", "dir/sent"], "1"))
    place = make(await rig.deploy("."), dict.fromkeys(["both", "kept", "new", "dir/result"], "theirs"))
    shutil.rmtree(rig.laptop)
    make(rig.laptop, dict.fromkeys(["edited", "both", "new"], "2"))
    await rig.deploy(".")
    assert read(place) == {"edited": "2"} | dict.fromkeys(["both", "kept", "new", "dir/result"], "theirs")
    assert "'./both', './kept', './new'." in rig.notes
    assert not (await rig.plan(".")).changes
    (place / "both").unlink()
    assert read(await rig.deploy("."))["both"] == "2"


async def test_a_result_that_was_fetched_and_sent_back_stays_the_containers(rig):
    place = make(await rig.deploy("."), {"result": "42"})
    make(rig.laptop, {"result": "42"})
    await rig.deploy(".")
    (rig.laptop / "result").unlink()
    await rig.deploy(".")
    assert (read(place), rig.notes) == ({"result": "42"}, "")


async def test_a_bind_that_has_gone_from_the_laptop_keeps_its_files(rig):
    make(rig.laptop, {"data/a": "1"})
    place = await rig.deploy("./data")
    make(rig.laptop, {"data/out": Link("/etc")})
    with pytest.raises(FailedPreconditionError, match=r"copy as it is, move \./data aside"):
        await rig.plan("./data")
    shutil.rmtree(rig.laptop / "data")
    assert (await rig.deploy("./data"), read(place)) == (place, {"a": "1"})


async def test_a_single_file_keeps_its_inode_and_can_be_changed_back(rig):
    make(rig.laptop, {"app.conf": "first"})
    with (await rig.deploy("./app.conf")).open() as mounted:
        for text in ("much longer than before", "", "x"):
            make(rig.laptop, {"app.conf": text})
            await rig.apply("./app.conf")
            assert os.pread(mounted.fileno(), 99, 0) == text.encode()
            await rig.binds.undo("demo")
            assert os.pread(mounted.fileno(), 99, 0) == b"first"


async def test_no_link_that_a_container_plants_is_followed(rig, tmp_path):
    outside = make(tmp_path / "outside", before := {"edited": "1", "removed": "1"})
    make(rig.laptop, {"dir/edited": "1", "dir/removed": "1", "file": "1", "pipe": "1"})
    place = await rig.deploy(".")
    shutil.rmtree(place / "dir")
    for name in ("file", "pipe"):
        (place / name).unlink()
    os.mkfifo(place / "pipe")
    make(place, {"dir": Link(str(outside)), "file": Link(f"{outside}/edited"), "later": Link(str(outside))})
    (rig.laptop / "dir/removed").unlink()
    make(rig.laptop, dict.fromkeys(["dir/edited", "dir/added", "file", "pipe", "later/x"], "2"))
    await rig.deploy(".", "./later")
    assert read(rig.mounts["/1"]) == {"x": "2"} and not rig.mounts["/1"].is_symlink()
    assert await rig.binds.remove("demo", "") == []
    assert (read(outside), rig.binds.kept(), read(rig.state / "binds")) == (before, [], {})


async def test_a_bind_within_another_is_one_folder_through_both(rig):
    make(rig.laptop, {"code": "1", "a/data/seed": "1"})
    outer = make(await rig.deploy("."), {"a/data/result": "theirs"})
    whole = read(outer)
    await rig.apply(".", "./a/data")
    await rig.binds.undo("demo")
    assert read(outer) == whole
    await rig.deploy(".", "./a/data")
    inner = rig.mounts["/1"]
    assert (rig.mounts["/0/a/data"], read(outer)) == (inner, {"code": "1", "a/data": None})
    make(rig.laptop, {"a/data/seed": "2"})
    await rig.deploy(".")
    assert (rig.mounts["/0/a/data"], read(inner)) == (inner, {"seed": "2", "result": "theirs"})


async def test_what_a_container_wrote_follows_a_bind_that_is_narrowed(rig):
    make(rig.laptop, {"code": "1", "data/seed": "1"})
    make(await rig.deploy("."), {"data/result": "theirs"})
    make(rig.laptop, {"data/seed": "2"})
    assert read(inner := await rig.deploy("./data")) == {"seed": "2", "result": "theirs"}
    assert (read(await rig.deploy(".")), rig.mounts["/0/data"]) == ({"code": "1", "data": None}, inner)


async def test_what_another_mount_hides_is_neither_sent_nor_removed(rig):
    make(rig.laptop, {"code": "1", "cache/old": "1", "a/kept/old": "1"})
    await rig.deploy(".", "./a/kept")
    inner = rig.mounts["/1"]
    make(rig.laptop, {"code": "2", "cache/new": "", ".venv/torch.so": "", "data": Link("/mnt/data")})
    os.truncate(rig.laptop / ".venv/torch.so", 2**32)
    volumes = [f"volume:/0/{way}" for way in (".venv", "cache/", "data", "a")]
    place = await rig.deploy(".", volumes=volumes)
    assert read(place) == {"code": "2", "cache/old": "1", ".venv": None, "a/kept": None}
    assert read(inner) == {"old": "1"}
    shutil.rmtree(rig.laptop / "cache")
    assert read(await rig.deploy(".", volumes=volumes))["cache/old"] == "1"


async def test_folders_as_people_have_them(rig):
    model = ".cache/hub/models--a--b"
    folder = {
        ".git/objects/ab/cdef": "1",
        ".venv/pyvenv.cfg": "",
        ".venv/bin/python": Link("/usr/bin/python3"),
        ".venv/lib64": Link("lib"),
        "node_modules/.bin/tsc": Link("../typescript/bin/tsc"),
        f"{model}/blobs/9f": "weights",
        f"{model}/snapshots/1/model.bin": Link("../../blobs/9f"),
        "my runs/17/empty": "",
    }
    # The second space is the one that a Japanese keyboard types.
    top = make(rig.laptop / (name := "./a b\u3000c"), folder)
    (top / ".git/objects/ab/cdef").chmod(0o444)
    make(top, {"my runs/latest": Link(f"{top}/my runs/17"), "top": Link(str(top))})
    relative = {"my runs/latest": Link("../my runs/17"), "top": Link(".")}
    assert read(await rig.deploy(name)) == folder | relative


async def test_a_bound_file_that_a_container_wrote_is_given_up_by_emptying_it(rig):
    make(rig.laptop, {"app.conf": "1"})
    (place := await rig.deploy("./app.conf")).write_text("theirs")
    make(rig.laptop, {"app.conf": "2"})
    await rig.deploy("./app.conf")
    assert (place.read_text(), "empty it on the host" in rig.notes) == ("theirs", True)
    place.write_text("")
    assert ((await rig.deploy("./app.conf")).read_text(), rig.notes) == ("2", "")


async def test_a_containers_edit_that_was_fetched_can_be_edited_further(rig):
    make(rig.laptop, {"notebook": "1"})
    place = make(await rig.deploy("."), {"notebook": "theirs"})
    for text in ("theirs", "theirs and mine"):
        make(rig.laptop, {"notebook": text})
        await rig.deploy(".")
    assert (read(place), rig.notes) == ({"notebook": "theirs and mine"}, "")


async def test_one_upload_counts_for_each_bind_that_it_fills(rig, monkeypatch):
    monkeypatch.setattr(sent_binds, "MAX_ENTRIES", 5)
    make(rig.laptop, {"a/x": "", "b/x": "", "c/x": ""})
    with pytest.raises(InvalidArgumentError, match="more than 5 files and folders"):
        await rig.apply("./a", "./b", "./c")
    assert rig.binds.kept() == []


async def test_a_full_disk_changes_nothing(rig, monkeypatch):
    make(rig.laptop, before := {"a/x": "1", "b/x": "1"})
    await rig.deploy("./a", "./b")
    make(rig.laptop, {"a/x": "2", "b/x": "too much"})
    write = writing.write

    def fill_up(entry, *rest):
        if entry.size > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(entry, *rest)

    monkeypatch.setattr(writing, "write", fill_up)
    with pytest.raises(FailedPreconditionError, match="No space left"):
        await rig.apply("./a", "./b")
    assert [read(place)["x"] for place in rig.mounts.values()] == list(before.values())
    assert not list(rig.state.glob("**/pending"))


def random_folder(chance, prefix=""):
    found = {}
    for name in chance.sample("abc", chance.randint(0, 3)):
        kind = chance.choice(["1", "2", "", None, Link("a"), Link("b"), "deep", "deep"])
        inner = random_folder(chance, f"{prefix}{name}/") if kind == "deep" and len(prefix) < 4 else {}
        found |= inner or {prefix + name: kind}
    return found


async def test_any_change_is_made_exactly_and_undone_exactly_even_after_a_crash(rig, monkeypatch):
    chance, put, present = random.Random(15), Change._put, read(await rig.deploy("."))

    def put_or_crash(*arguments):
        if chance.random() < 0.3:
            raise FailedPreconditionError("The power is cut.")
        return put(*arguments)

    async def too_late(_project):
        pass

    for _ in range(60):
        shutil.rmtree(rig.laptop)
        make(rig.laptop, wanted := random_folder(chance))
        with monkeypatch.context() as patch, contextlib.suppress(FailedPreconditionError):
            patch.setattr(Change, "_put", put_or_crash)
            patch.setattr(rig.binds, "undo", too_late)
            await rig.apply(".")
        rig.restart()
        assert (await rig.binds.undo("demo"), read(rig.mounts["/0"])) == ([], present)
        assert (read(await rig.deploy(".")), rig.notes) == (present := wanted, "")


async def test_files_have_their_owners_on_the_laptop_or_else_the_users_account(rig):
    needs.root_user()
    os.chown(make(rig.laptop, {"file": "1"}) / "file", 1000, 100)
    (rig.laptop / "file").chmod(0o6755)
    admins = await rig.deploy(".")
    alices = await rig.deploy(".", user=User(name="alice"), account=Account("alice", 2001, {"alice": 2001}))
    found = [(place / "file").stat() for place in (admins, alices)]
    assert [(one.st_uid, one.st_gid, one.st_mode) for one in found] == [
        (1000, 100, 0o100755),
        (2001, 2001, 0o100755),
    ]
    assert (rig.state / "binds").stat().st_mode & 0o77 == 0
    await rig.binds.remove("demo", "bob")
    await rig.binds.remove("demo", "alice")
    assert rig.binds.kept() == [("demo", "", ".")]


async def test_a_large_bind_is_read_only_when_a_host_needs_it(rig):
    os.truncate(make(rig.laptop, {"models/big": ""}) / "models/big", 2**31)
    with pytest.raises(FailedPreconditionError, match="yet to be read") as refusal:
        await rig.plan("./models")
    assert not rig.files.read_the_rest(UnavailableError("The inventory is down."), has_begun=False)
    assert rig.files.read_the_rest(UnavailableError(f"One host is silent. {refusal.value}"), has_begun=True)
    with pytest.raises(
        FailedPreconditionError, match=r"\./models cannot be sent.*1 GiB.*named volume"
    ) as refusal:
        await rig.binds.plan(rig.files.project, None)
    assert not rig.files.read_the_rest(refusal.value, has_begun=False)


@contextlib.contextmanager
def as_nobody():
    os.seteuid(65534)
    try:
        yield
    finally:
        os.seteuid(0)


async def test_a_shim_that_is_not_root_lets_anyone_write_and_names_what_it_cannot_remove():
    needs.root_user()
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder))
        # Python's own modules may be where only root can read them.
        await asyncio.to_thread(int)
        for path in (folder, rig.state):
            os.chown(path, 65534, 0)
        (make(rig.laptop, {"data/file": "1", "conf": "1"}) / "conf").chmod(0o444)
        with as_nobody():
            place = await rig.deploy("./data", "./conf")
        assert [path.stat().st_mode & 0o777 for path in (place, place / "file")] == [0o777, 0o666]
        make(place, {"roots/file": "theirs"})
        make(rig.laptop, {"data/roots/new": "2", "data/file": "2", "conf": "2"})
        with as_nobody():
            await rig.deploy("./data", "./conf")
            assert (read(place), rig.mounts["/1"].read_text()) == ({"file": "2", "roots/file": "theirs"}, "2")
            assert "./data/roots/new" in rig.notes
            assert "cannot remove" in (await rig.binds.remove("demo", ""))[0]


def test_a_shim_in_a_container_finds_its_folder_as_the_engine_sees_it(tmp_path):
    needs.root_user()
    make(tmp_path, {"volume one": None, "state": None, "private": None})
    ask = "import sys, pathlib, gpufleet_shim.runtimes.docker.engine_view as view\n"
    ask += "for name in 'state', 'private': print(view.path_of(pathlib.Path(name), 'unix://engine'))"
    script = 'mount --bind "volume one" state; mount -t tmpfs tmpfs private; exec "$@"'
    command = [needs.program("unshare"), "--mount", "sh", "-ec", script, "sh", sys.executable, "-c", ask]
    with contextlib.chdir(tmp_path), socket.socket(socket.AF_UNIX) as engine:
        engine.bind("engine")
        engine.listen()
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == f"{tmp_path}/volume one\n"
    assert "Docker cannot see the shim's state folder" in done.stderr
