"""Writes an execution's log, and defines its format. A supervisor imports it, so it imports only `os`.

A log is a series of segments, `log.0`, `log.1` and so on. A segment is a series of frames: one byte for the
stream, three for the length, eight for the offset of its first byte in the whole output, and then the bytes.
Where output was dropped, the offsets jump. Another format must take other bytes for its streams.
"""

# ruff: noqa: PTH108, PTH123, PTH208
import os

MAX_LOG_BYTES = 64 * 2**20
SEGMENTS = 16
HEADER_BYTES = 12
_STDOUT, _STDERR = 1, 2
_MAX_FRAME_BYTES = 2**16

# Whether it went to standard error, the offset of its first byte, and the bytes.
Frame = tuple[bool, int, bytes]


class LogWriter:
    """Appends to the log in a folder, and keeps its first segment and its latest ones.

    It never raises: output that the disk does not take is dropped. It blocks as a write to a file does.
    """

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int = MAX_LOG_BYTES) -> None:
        self._folder, self._segment_bytes = os.fspath(folder), max_bytes // SEGMENTS
        self._file: int | None = None
        self._number = self._size = 0
        # How many bytes it was given, with those that an earlier writer stored.
        self.offset = 0
        self.has_failed = False
        try:
            self._resume()
        except OSError:
            self.has_failed = True
        self._stored = self.offset

    def write(self, stderr: bool, data: bytes) -> None:
        step = min(_MAX_FRAME_BYTES, self._segment_bytes - HEADER_BYTES)
        for start in range(0, len(data), step):
            self._append(stderr, data[start : start + step])

    def close(self) -> None:
        """Returns when the log is on disk."""
        if self._stored < self.offset:
            # An empty frame tells readers how much is missing at the end.
            self._append(True, b"")
        if self._file is not None:
            self._close_segment()
            for number in segment_numbers(self._folder):
                _sync(segment_path(self._folder, number))

    def _resume(self) -> None:
        numbers = segment_numbers(self._folder)
        for number in reversed(numbers):
            with open(segment_path(self._folder, number), "rb") as file:
                frames, size = parse_frames(file.read())
            if number == numbers[-1]:
                self._number, self._size = number, size
            if frames:
                self.offset = frames[-1][1] + len(frames[-1][2])
                return

    def _append(self, stderr: bool, data: bytes) -> None:
        stream = _STDERR if stderr else _STDOUT
        frame = bytes([stream]) + len(data).to_bytes(3) + self.offset.to_bytes(8) + data
        self.offset += len(data)
        try:
            file = self._segment_with_room(len(frame))
            if os.pwrite(file, frame, self._size) == len(frame):
                self._size, self._stored = self._size + len(frame), self.offset
                return
            os.ftruncate(file, self._size)
        except OSError:
            pass
        self.has_failed = True

    def _segment_with_room(self, size: int) -> int:
        if self._size + size > self._segment_bytes:
            self._close_segment()
            self._number, self._size = self._number + 1, 0
            if self._number >= SEGMENTS:
                os.unlink(segment_path(self._folder, self._number - SEGMENTS + 1))
        if self._file is None:
            self._file = os.open(segment_path(self._folder, self._number), os.O_WRONLY | os.O_CREAT, 0o600)
            # An earlier writer may have been killed in the middle of a frame.
            os.ftruncate(self._file, self._size)
        return self._file

    def _close_segment(self) -> None:
        file, self._file = self._file, None
        try:
            if file is not None:
                os.close(file)
        except OSError:
            self.has_failed = True


def segment_path(folder: str | os.PathLike[str], number: int) -> str:
    return f"{os.fspath(folder)}/log.{number}"


def segment_numbers(folder: str | os.PathLike[str]) -> list[int]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return sorted(int(name[4:]) for name in names if name.startswith("log.") and name[4:].isdecimal())


def parse_frames(data: bytes) -> tuple[list[Frame], int]:
    """Returns the whole frames at the start of the data, and how many of its bytes they take."""
    frames, position = [], 0
    while (start := position + HEADER_BYTES) <= len(data) and data[position] in (_STDOUT, _STDERR):
        end = start + int.from_bytes(data[position + 1 : position + 4])
        if end > len(data):
            break
        frames.append((data[position] == _STDERR, first_offset(data[position:start]), data[start:end]))
        position = end
    return frames, position


def first_offset(header: bytes) -> int:
    return int.from_bytes(header[4:HEADER_BYTES])


def _sync(path: str) -> None:
    try:
        with open(path, "rb", buffering=0) as file:
            os.fdatasync(file)
    except OSError:
        pass
