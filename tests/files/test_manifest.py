import os
import random
import stat

import pytest

from gpufleet_files import manifest, scanning, writing
from gpufleet_files.manifest import Entry, Manifest
from gpufleet_files.scanning import Snapshot
from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError
from tests.support.folders import Link, make, read

FOLDER, FILE, LINK = stat.S_IFDIR | 0o755, stat.S_IFREG | 0o644, stat.S_IFLNK | 0o777
TOP = Entry(b"", FOLDER)
SAMPLE = {"a/b.txt": "b", "a-1": "", "empty": None, "to-b": Link("a/b.txt"), os.fsdecode(b"caf\xe9\n"): "x"}


def snapshot(path):
    return Snapshot(path, scanning.listing(path))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def link(path, target):
    return Entry(path, LINK, len(target), target)


def test_a_folder_comes_out_as_it_went_in(tmp_path):
    source = make(tmp_path / "source", SAMPLE | {"large": random.Random(1).randbytes(2 * 2**20 + 5)})
    (source / "a-1").chmod(0o4750)
    expected = read(source)
    os.mkfifo(source / "fifo")
    os.mknod(source / "socket", stat.S_IFSOCK)
    taken = snapshot(source)

    def contents(entry):
        return taken.read(name for name, _ in entry.blocks())

    writing.lay_out(Manifest.parse(taken.manifest.data), tmp_path / "copy", contents)

    assert read(tmp_path / "copy") == expected
    assert stat.S_IMODE((tmp_path / "copy/a-1").stat().st_mode) == 0o750
    assert names(tmp_path) == ["copy", "source"]


def test_the_id_follows_names_modes_and_contents_and_not_times(tmp_path):
    ids = [snapshot(source := make(tmp_path, SAMPLE)).manifest.id]
    os.utime(source / "a-1", (1, 1))
    assert snapshot(source).manifest.id == ids[0]
    for change in (
        lambda path: path.chmod(0o700),
        lambda path: path.write_text("1"),
        lambda path: path.unlink(),
    ):
        change(source / "a-1")
        ids.append(snapshot(source).manifest.id)
    assert len(set(ids)) == 4


@pytest.mark.parametrize(
    "change", [lambda path: path.write_text("new"), os.unlink, lambda path: os.truncate(path, 1)]
)
def test_a_file_that_changes_before_it_is_sent_is_named(tmp_path, change):
    taken = snapshot(make(tmp_path, {"log": "old"}))
    change(tmp_path / "log")
    with pytest.raises(FailedPreconditionError, match="/log' changed while it was being sent"):
        list(taken.read(taken.manifest.blocks))


def test_the_limits_are_checked_before_anything_is_read(tmp_path, monkeypatch):
    os.truncate(make(tmp_path, {"small": "", "model.bin": ""}) / "model.bin", 2**40)
    with pytest.raises(scanning.TooLargeError, match=r"limit of 1 GiB, with 'model\.bin' of 1024 GiB"):
        scanning.listing(tmp_path)
    os.truncate(tmp_path / "model.bin", 0)
    monkeypatch.setattr(manifest, "MAX_FILES", 2)
    whole = snapshot(tmp_path).manifest
    assert Manifest.parse(whole.data).file_count == 2
    with pytest.raises(scanning.TooLargeError, match="limit of 2"):
        scanning.listing(make(tmp_path, {"third": ""}))
    with pytest.raises(InvalidArgumentError, match="more files than the limit"):
        Manifest.parse(Manifest([*whole.entries, Entry(b"third", FILE)]).data)


@pytest.mark.parametrize(
    "entries",
    [
        [],
        [Entry(b"a", FILE)],
        [link(b"", b"/")],
        [Entry(b"", FILE), Entry(b"a", FILE)],
        *(
            [TOP, Entry(path, FILE)]
            for path in (b"", b"..", b"../a", b"/a", b".", b"a/", b"a/b", b"a\0", b"n" * 256)
        ),
        [TOP, Entry(b"a", FOLDER), Entry(b"a/..", FOLDER)],
        [TOP, Entry(b"a", FOLDER), Entry(b"a//b", FILE)],
        [TOP, link(b"a", b"/etc"), Entry(b"a/passwd", FILE)],
        [TOP, link(b"a", b"/etc"), Entry(b"a", FOLDER)],
        [TOP, link(b"a", b"")],
        [TOP, Entry(b"a", FILE | stat.S_ISUID)],
        [TOP, Entry(b"a", stat.S_IFCHR | 0o666)],
        [TOP, Entry(b"a", FILE, 2**63)],
        [TOP, Entry(b"a", FILE, 2**30 + 1, bytes(32 * 1025))],
        [TOP, Entry(b"a", FILE, 1, bytes(32)), Entry(b"b", FILE, 2**20, bytes(32))],
        [TOP, *(Entry(b"/".join([b"d"] * depth), FOLDER) for depth in range(1, 300))],
    ],
)
def test_a_hostile_manifest_is_refused(entries):
    with pytest.raises(InvalidArgumentError, match="list of files is refused"):
        Manifest.parse(Manifest(entries).data)


def test_a_mangled_manifest_is_refused_or_stays_in_its_folder(tmp_path):
    data = snapshot(make(tmp_path / "source", SAMPLE | {"up": Link("..")})).manifest.data
    chance, accepted = random.Random(15), 0
    for number in range(3000):
        mangled, at = bytearray(data), chance.randrange(len(data))
        mangled[at : at + chance.choice([0, 1, 1, 2, 20])] = chance.choice(
            [b"/", b"..", b"\0", b"up", chance.randbytes(1)]
        )
        try:
            parsed = Manifest.parse(bytes(mangled))
        except InvalidArgumentError:
            continue
        assert parsed.data == mangled
        (box := tmp_path / f"box-{number}").mkdir()
        writing.lay_out(parsed, box / "copy", lambda entry: [b"x"])
        assert names(box) == ["copy"]
        accepted += 1
    assert len(names(tmp_path)) == accepted + 1 > 100


@pytest.mark.parametrize(
    ("entries", "refused"),
    [
        ({"a/up": Link("../b"), "gone": Link("nothing"), "loop": Link("loop")}, ""),
        ({"a/up": Link("../../b")}, "a/up"),
        ({"key": Link("/etc/shadow")}, "key"),
        ({"a/top": Link(".."), "out": Link("a/top/..")}, "out"),
        ({".venv/pyvenv.cfg": "", ".venv/bin/python": Link("/usr/bin/python3")}, ""),
        ({".venv/pyvenv.cfg": "", ".venv/data": Link("/data")}, ".venv/data"),
    ],
)
def test_links_that_lead_out(tmp_path, entries, refused):
    found = snapshot(make(tmp_path, entries)).manifest
    if refused:
        with pytest.raises(InvalidArgumentError, match=f"The link '{refused}' leads out of the folder"):
            found.check_links()
    else:
        found.check_links()
