import asyncio
import os
import re

from hypothesis import given
from hypothesis import strategies as st

from gpufleet_shim.runtimes.log_files import LogWriter, log_bytes, read_log
from tests.support.plain_processes import fill, small_disk
from tests.support.waiting import eventually, patiently

WRITES = st.lists(st.tuples(st.booleans(), st.text("ab\n", max_size=40).map(str.encode)), max_size=8)


def write(folder, writes, **options):
    writer = LogWriter(folder, **options)
    for stderr, data in writes:
        writer.write(stderr, data)
    writer.close()
    return writer


async def read(folder, **options):
    return [piece async for piece in read_log(folder, **options)]


def by_byte(pieces):
    return [(piece[0], byte) for piece in pieces for byte in piece[1]]


@given(WRITES, st.integers(0, 100), st.none() | st.integers(0, 10))
def test_a_reader_gets_what_follows_its_offset_and_its_tail(tmp_path_factory, writes, offset, tail):
    folder = tmp_path_factory.mktemp("log")
    write(folder, writes[:3], max_bytes=16 * 90)
    write(folder, writes[3:], max_bytes=16 * 90)
    whole = b"".join(data for _, data in writes)
    lines = whole.splitlines(keepends=True)
    start = max(offset, 0 if tail is None else len(b"".join(lines[: max(0, len(lines) - tail)])))
    pieces = asyncio.run(read(folder, offset=offset, tail=tail))
    assert by_byte(pieces) == by_byte(writes)[start:]
    assert all(whole[: piece.offset].endswith(piece.data) for piece in pieces)


@given(st.lists(st.sampled_from([b"\1", b"\2", b"\0\0\2", bytes(7), b"\xff", b"\n"])), st.none() | st.just(2))
def test_a_damaged_log_can_be_read_and_written(tmp_path_factory, words, tail):
    folder = tmp_path_factory.mktemp("log")
    (folder / "log.0").write_bytes(b"".join(words))
    write(folder, [(False, b"more")])
    offsets = [piece.offset for piece in asyncio.run(read(folder, tail=tail))]
    assert offsets == sorted(set(offsets))


async def test_a_missing_log_is_empty(tmp_path):
    assert await read(tmp_path / "absent", tail=3) == []


async def test_small_writes_come_in_one_piece(tmp_path):
    write(tmp_path, [(False, b"line\n")] * 1000)
    assert await read(tmp_path) == [(False, b"line\n" * 1000, 5000)]


async def test_a_long_log_keeps_both_ends_and_counts_what_it_dropped(tmp_path):
    lines = [b"%d\n" % number for number in range(5000)]
    whole = b"".join(lines)
    write(tmp_path, [(False, line) for line in lines], max_bytes=16_000)
    assert log_bytes(tmp_path) <= 16_000
    first, notice, *latest = await read(tmp_path)
    end = b"".join(piece.data for piece in latest)
    assert (whole.startswith(first.data), whole.endswith(end), latest[-1].offset) == (True, True, len(whole))
    dropped = len(whole) - len(first.data) - len(end)
    assert notice.data.decode() == f"\n[gpufleet: {dropped:,} bytes of output were dropped here]\n"
    assert await read(tmp_path, offset=notice.offset) == latest
    assert b"".join(piece.data for piece in await read(tmp_path, tail=2)) == b"4998\n4999\n"


async def test_a_new_writer_goes_on_after_half_a_frame(tmp_path):
    write(tmp_path, [(False, b"whole"), (False, b"a frame that is cut")])
    os.truncate(tmp_path / "log.0", log_bytes(tmp_path) - 1)
    assert LogWriter(tmp_path).offset == 5
    write(tmp_path, [(True, b"!")])
    assert await read(tmp_path) == [(False, b"whole", 5), (True, b"!", 6)]


async def test_a_follower_gets_output_as_it_comes_and_all_of_it_at_the_end(tmp_path):
    ended, seen, writer = asyncio.Event(), bytearray(), LogWriter(tmp_path, max_bytes=16 * 50)

    async def follow():
        async for piece in read_log(tmp_path, follow_until=ended):
            seen.extend(piece.data)

    following = asyncio.create_task(follow())
    writer.write(False, b"one")
    await eventually(lambda: seen == b"one")
    writer.write(True, b"two" * 50)
    writer.close()
    ended.set()
    async with patiently(lambda: seen):
        await following
    assert seen == b"one" + b"two" * 50


async def test_a_reader_that_does_not_follow_ends_during_a_flood(tmp_path):
    writer = LogWriter(tmp_path, max_bytes=16 * 50)
    writer.write(False, b"x" * 100)
    async with patiently(lambda: writer.offset):
        async for _ in read_log(tmp_path):
            writer.write(False, b"x" * 100)
    writer.close()


async def test_a_log_goes_on_once_a_full_disk_has_room(tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        writer = LogWriter(disk)
        writer.write(False, b"before")
        fill(disk)
        writer.write(False, bytes(20_000))
        (disk / "filler").unlink()
        writer.write(False, b"after")
        writer.close()
        text = b"".join(piece.data for piece in await read(disk)).decode()
    assert writer.has_failed
    assert re.fullmatch(r"before\n\[gpufleet: 20,000 bytes .*\]\nafter", text)
