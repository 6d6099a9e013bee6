"""The rules of a copy, which the client and the shim share."""

import contextlib
import os
import random
import subprocess
import tarfile
import tracemalloc
from pathlib import Path

import pytest

from gpufleet.inventory.v1.copy_service_pb2 import ReadArchiveResponse, WriteArchiveRequest
from gpufleet.inventory.v1.forward_service_pb2 import ForwardRequest, ForwardResponse
from gpufleet_files.copying import packing, paths, reading, unpacking
from gpufleet_rpc import bulk
from gpufleet_rpc.errors import GpufleetError, UnavailableError
from tests.support.transfers import archive_of, described, make_folder, member, names

DIR, LINK, HARD = tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("src/sub", "out/dir"):
        Path(folder).mkdir(parents=True)
    for file in ("src/a", "src/sub/b", "out/file"):
        Path(file).write_text(file)
    Path("link").symlink_to("src/a")


def copy(source, destination, **options):
    unpacking.unpack(reading.entries(packing.pack(source, **options)), destination, paths.name_of(source))


def unpack(archive, destination="out/new", skipped=None):
    unpacking.unpack(reading.entries([archive], skipped), destination, "top")


@pytest.mark.parametrize(
    ("source", "destination", "added"),
    [
        ("src/a", "out/new", ["new"]),
        ("src/a", "out/dir", ["dir/a"]),
        ("src/a", "out/dir/.", ["dir/a"]),
        ("src", "out/new", ["new", "new/a", "new/sub", "new/sub/b"]),
        ("src/sub", "out/new/", ["new", "new/b"]),
        ("src/sub", "out/dir", ["dir/sub", "dir/sub/b"]),
        ("src/sub/", "out/dir", ["dir/sub", "dir/sub/b"]),
        ("src/sub/.", "out/dir", ["dir/b"]),
        ("src/sub/.", "out/new", ["new", "new/b"]),
    ],
)
def test_a_copy_lands_where_docker_cp_puts_it(source, destination, added):
    copy(source, destination)
    assert names(Path("out")) == sorted(["dir", "file", *added])


@pytest.mark.parametrize(
    ("source", "destination", "words"),
    [
        ("nothing", "out", "Cannot read 'nothing': No such file"),
        ("src/a/", "out", "Cannot read 'src/a/': Not a directory"),
        ("src/a", "out/new/", "The folder 'out/new/' does not exist"),
        ("src/a", "out/file/", "'out/file/' is not a folder"),
        ("src/a", "out/new/deeper", "Cannot write 'out/new/deeper': No such file"),
        ("src", "out/file", "'out/file' is not a folder, so a folder cannot replace it"),
        ("src/a", "out/pipe", "'out/pipe' is a device, a pipe or a socket"),
    ],
)
def test_a_copy_that_docker_cp_refuses(source, destination, words):
    os.mkfifo("out/pipe")
    with pytest.raises(GpufleetError, match=words):
        copy(source, destination)
    assert names(Path("out")) == ["dir", "file", "pipe"]


def test_modes_times_and_links_are_kept_also_when_it_is_copied_over_itself(tmp_path):
    source = make_folder(tmp_path / "results")
    copy("results", "out")
    assert described(Path("out/results")) == described(source)
    Path("out/results/run.sh").write_text("changed")
    Path("out/results/own").write_text("stays")
    copy("results", "out")
    assert names(Path("out/results")) == sorted([*names(source), "own"])
    assert Path("out/results/run.sh").read_text() == "#!/bin/sh\n"
    assert Path("out/results/same").samefile("out/results/sub/weights")


def test_tar_itself_reads_and_writes_the_same_archives(tmp_path):
    source = make_folder(tmp_path / "results")
    subprocess.run(["tar", "-xp", "-C", "out/dir"], input=b"".join(packing.pack("results")), check=True)
    unpack(subprocess.run(["tar", "-c", "--format=pax", "results"], capture_output=True, check=True).stdout)
    assert described(Path("out/dir/results")) == described(Path("out/new")) == described(source)


def test_a_link_is_copied_as_a_link_unless_it_is_followed_and_the_destinations_own_is_followed():
    copy("link", "out")
    copy("link", "out/dir", follow_link=True)
    assert (Path("out/link").readlink(), Path("out/dir/link").read_text()) == (Path("src/a"), "src/a")
    copy("src/sub/b", "link")
    assert (Path("link").is_symlink(), Path("src/a").read_text()) == (True, "src/sub/b")


def test_a_folder_can_be_copied_into_itself():
    copy("src", "src/sub")
    assert names(Path("src/sub/src")) == ["a", "sub", "sub/b"]


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ([member("top/../escaped")], "leads out"),
        ([member("/top/escaped")], "leads out"),
        ([member("beside")], "leads out"),
        ([member("top/l", LINK, "/etc")], "is a link to '/etc', which leads out"),
        ([member("top/l", LINK, "../file")], "leads out"),
        ([member("top/here", LINK, "."), member("top/l", LINK, "here/../file")], "leads out"),
        ([member("top/l", LINK, "."), member("top/l/x")], "follows no folder"),
        ([member("top/l", LINK, "x"), member("top/l", content=b"through")], "File exists"),
        ([member("top/h", HARD, "../file")], "leads out"),
        ([member("top/h", HARD, "top/nothing")], "hard link to no file"),
        (
            [member("top/d", DIR), member("top/d/l", LINK, "../ok"), member("top/h", HARD, "top/d/l")],
            "hard link to no file",
        ),
        ([member("top/null", tarfile.CHRTYPE)], "is a device or a pipe"),
        ([member("top/su", mode=0o4755)], "setuid"),
        ([member("top")], "follows no folder"),
        ([member("top/" + "x" * reading.MAX_HEADER_BYTES)], "damaged"),
        ([member("top" + "/d" * depth, DIR) for depth in range(1, 202)], "200 folders deep"),
    ],
)
def test_an_unsafe_archive_is_refused_and_leaves_nothing(tmp_path, members, words):
    before = names(tmp_path)
    with pytest.raises(GpufleetError, match=words):
        unpack(archive_of(member("top/ok"), *members))
    assert names(tmp_path) == before


def test_nothing_is_written_through_a_link_that_the_destination_has():
    Path("out/dir/top").mkdir()
    Path("out/dir/top/d").symlink_to("../../../src")
    with pytest.raises(GpufleetError, match="'out/dir/top/d' is not a folder"):
        unpack(archive_of(member("top/d", DIR), member("top/d/a")), "out/dir")
    unpack(archive_of(member("top/d", content=b"replaced")), "out/dir")
    assert (Path("src/a").read_text(), Path("out/dir/top/d").read_text()) == ("src/a", "replaced")


def test_unsafe_entries_can_be_left_out_and_the_first_are_named():
    links = (member(f"top/{number}", LINK, "/usr/bin/python3") for number in range(30))
    unpack(
        archive_of(member("top/su", mode=0o2755, content=b"x"), *links, member("top/ok")),
        skipped=(told := []),
    )
    assert names(Path("out/new")) == ["ok"]
    assert (told[0], told[20:]) == (
        "'top/su' has a setuid or setgid bit. It was left out.",
        ["More were left out."],
    )


def test_an_archive_that_is_cut_anywhere_changes_nothing():
    copy("src/.", "out")
    Path("src/a").write_text("new" * 400)
    archive, before = b"".join(packing.pack("src/.")), names(Path("out"))
    for length in range(0, len(archive), 128):
        with pytest.raises(UnavailableError, match="cut off"):
            unpacking.unpack(reading.entries([archive[:length]]), "out", "")
        assert (names(Path("out")), Path("out/a").read_text()) == (before, "src/a")


def test_a_file_that_shrinks_meanwhile_fails_the_copy():
    Path("src/a").write_bytes(bytes(4 * packing.CHUNK_BYTES))
    next(chunks := packing.pack("src/a"))
    Path("src/a").write_text("")
    with pytest.raises(GpufleetError, match="'src/a' became shorter"):
        list(chunks)


def test_a_damaged_archive_gives_a_copy_or_a_clear_error(tmp_path):
    members = (member("top/d", DIR), member("top/d/" + "é" * 60), member("top/l", LINK, "d"), member("top/f"))
    whole, chance, before = (
        archive_of(*members, member("top/h", HARD, "top/f")),
        random.Random(1),
        names(tmp_path),
    )
    for _ in range(500):
        archive, block = bytearray(whole), 512 * chance.randrange(9)
        for _ in range(chance.randint(1, 6)):
            archive[block + chance.choice([chance.randrange(260), 0, 4, 124, 136, 156])] = chance.choice(
                b"\0\xff\x80./0127xgLKS"
            )
        # With the right checksum, the damage gets past the first check.
        archive[block + 148 : block + 156] = (
            b"%06o\0 " % tarfile.calc_chksums(archive[block : block + 512])[0]
        )
        with contextlib.suppress(GpufleetError):
            unpack(bytes(archive), f"out/new-{chance.random()}")
    assert [name for name in names(tmp_path) if not name.startswith("out/new-")] == before


def test_memory_does_not_grow_with_the_size_or_the_number_of_files():
    def chunks(files):
        yield packing.header(member("top", DIR)[0])
        info, _ = member("")
        for number in range(files):
            info.name, info.size = f"top/{number}", 2**16
            yield packing.header(info) + bytes(info.size)
        yield packing.END

    def peak(files):
        tracemalloc.start()
        assert sum(1 for _ in reading.entries(chunks(files))) == files + 1
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(5000) < 2**20


@pytest.mark.parametrize("size", [0, 1, 127, 128, 129, 2**14 - 1, 2**14, 2**19])
def test_data_that_bypasses_protobuf_is_what_protobuf_makes_of_it(size):
    data = random.Random(size).randbytes(size)
    for message_type in (ForwardRequest, ForwardResponse, ReadArchiveResponse, WriteArchiveRequest):
        assert message_type.FromString(bulk.Data.of(data).SerializeToString()) == message_type(data=data)
        parsed = bulk.Parser(message_type).FromString(message_type(data=data).SerializeToString())
        assert (parsed.data, isinstance(parsed, bulk.Data)) == (data, size > 0)
    last = ForwardRequest(data=data, end=True)
    assert bulk.Parser(ForwardRequest).FromString(last.SerializeToString()) == last
