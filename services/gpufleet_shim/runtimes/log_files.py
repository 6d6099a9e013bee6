"""Reads an execution's log, which a `LogWriter` may still be writing in this process or in another."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import NamedTuple

from gpufleet_shim.runtimes import log_writer
from gpufleet_shim.runtimes.log_writer import MAX_LOG_BYTES, Frame, LogWriter

__all__ = ["MAX_LOG_BYTES", "LogPiece", "LogWriter", "drop_log", "is_dropped", "log_bytes", "read_log"]

_BATCH_BYTES = 2**19
_DROPPED = "log.dropped"
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.25


class LogPiece(NamedTuple):
    """Output of one stream, or a line on standard error that says how much was dropped."""

    stderr: bool
    data: bytes
    # How many bytes were printed by its end, on both streams together.
    offset: int


async def read_log(
    folder: Path, *, offset: int = 0, tail: int | None = None, follow_until: asyncio.Event | None = None
) -> AsyncIterator[LogPiece]:
    """Yields the output after `offset`, or only its last `tail` lines. A missing log is an empty one.

    With `follow_until` it goes on until that is set, and all that was written by then is read.
    """
    if tail is not None:
        offset = max(offset, await asyncio.to_thread(_start_of_tail, folder, tail))
    cursor, pause = _Cursor(folder, offset), _SHORTEST_PAUSE_SECONDS
    # Without an end of its own, a reader that does not follow would never catch up with a flood.
    last_segment = None if follow_until else max(log_writer.segment_numbers(folder), default=0)
    while True:
        has_ended = follow_until is None or follow_until.is_set()
        while pieces := await asyncio.to_thread(cursor.read):
            pause = _SHORTEST_PAUSE_SECONDS
            for piece in pieces:
                yield piece
            if last_segment is not None and cursor.segment > last_segment:
                return
        if has_ended or follow_until is None:
            return
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(follow_until.wait(), pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def log_bytes(folder: Path) -> int:
    """How much of the disk the log takes."""
    total = 0
    for number in log_writer.segment_numbers(folder):
        with contextlib.suppress(FileNotFoundError):
            total += Path(log_writer.segment_path(folder, number)).stat().st_size
    return total


def drop_log(folder: Path) -> None:
    """Deletes a complete log. A segment becomes the mark of that, as a full disk may take no new file."""
    mark = folder / _DROPPED
    for number in log_writer.segment_numbers(folder):
        Path(log_writer.segment_path(folder, number)).replace(mark)
    written = mark.stat()
    os.truncate(mark, 0)
    os.utime(mark, (written.st_atime, written.st_mtime))


def is_dropped(folder: Path) -> bool:
    return (folder / _DROPPED).exists()


class _Cursor:
    """A reader's place in a log. It holds no file open, so a slow reader keeps no dropped segment on disk."""

    def __init__(self, folder: Path, offset: int) -> None:
        self._folder, self._offset = folder, offset
        self.segment, self._position = -1, 0

    def read(self) -> list[LogPiece]:
        """Returns the next batch, or nothing at the end."""
        if self.segment < 0:
            self.segment = _segment_at(self._folder, self._offset)
        while True:
            # Listed first, as a segment is complete only once a later one exists.
            later = [number for number in log_writer.segment_numbers(self._folder) if number > self.segment]
            frames, size = log_writer.parse_frames(_read(self._folder, self.segment, self._position))
            self._position += size
            if pieces := list(self._pieces(frames)):
                return pieces
            if not frames and not later:
                return []
            if not frames:
                self.segment, self._position = later[0], 0

    def _pieces(self, frames: list[Frame]) -> Iterator[LogPiece]:
        for stderr, start, data in _joined(frames):
            if start > self._offset:
                notice = f"\n[gpufleet: {start - self._offset:,} bytes of output were dropped here]\n"
                self._offset = start
                yield LogPiece(True, notice.encode(), start)
            if unread := data[self._offset - start :]:
                self._offset += len(unread)
                yield LogPiece(stderr, unread, self._offset)


def _joined(frames: list[Frame]) -> Iterator[Frame]:
    """Joins the frames of one stream that follow each other with nothing dropped between them."""
    sizes = itertools.accumulate((len(data) for _, _, data in frames), initial=0)
    keyed = (((frame[0], frame[1] - before), frame) for frame, before in zip(frames, sizes, strict=False))
    for _, group in itertools.groupby(keyed, key=lambda pair: pair[0]):
        run = [frame for _, frame in group]
        yield run[0][0], run[0][1], b"".join(data for _, _, data in run)


def _segment_at(folder: Path, offset: int) -> int:
    for number in reversed(log_writer.segment_numbers(folder)):
        header = _read(folder, number, 0, log_writer.HEADER_BYTES)
        if len(header) == log_writer.HEADER_BYTES and 0 < log_writer.first_offset(header) <= offset:
            return number
    return 0


def _start_of_tail(folder: Path, lines: int) -> int:
    is_last = True
    for _, start, data in _frames_backwards(folder):
        end = len(data)
        if is_last and data:
            if not lines:
                return start + end
            # The last line may have no end yet.
            is_last, end = False, end - 1
        if (count := data.count(b"\n", 0, end)) >= lines > 0:
            return start + len(data[:end].rsplit(b"\n", lines)[0]) + 1
        lines -= count
    return 0


def _frames_backwards(folder: Path) -> Iterator[Frame]:
    for number in reversed(log_writer.segment_numbers(folder)):
        # A batch at a time and joined, as a segment of tiny frames is large as objects.
        frames: list[Frame] = []
        position = 0
        while (parsed := log_writer.parse_frames(_read(folder, number, position)))[0]:
            frames += _joined(parsed[0])
            position += parsed[1]
        yield from reversed(frames)


def _read(folder: Path, segment: int, position: int, size: int = _BATCH_BYTES) -> bytes:
    try:
        with Path(log_writer.segment_path(folder, segment)).open("rb", buffering=0) as file:
            file.seek(position)
            return file.read(size)
    except FileNotFoundError:
        return b""
