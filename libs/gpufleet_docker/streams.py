"""Decodes the engine's JSON lines and multiplexed container output, which may be split at any byte."""

import json
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

_FRAME_HEAD = struct.Struct(">BxxxI")
_STDOUT = 1


class Output(NamedTuple):
    """A chunk of a container's stdout or stderr."""

    stderr: bool
    data: bytes


class JsonLines:
    """An incremental decoder of newline-delimited JSON."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> list[Any]:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        return [json.loads(line) for line in lines if line.strip()]


class Frames:
    """An incremental decoder of the multiplexed output of a container without a terminal.

    A frame is passed on in pieces, as it arrives.
    """

    def __init__(self) -> None:
        self._head = b""
        self._stream = _STDOUT
        self._bytes_left = 0

    def feed(self, data: bytes) -> list[Output]:
        """Neighbours from one stream are joined, since each line of a log is a frame."""
        joined: list[tuple[bool, bytearray]] = []
        for stderr, piece in self._pieces(memoryview(data)):
            if not joined or joined[-1][0] != stderr:
                joined.append((stderr, bytearray()))
            joined[-1][1].extend(piece)
        return [Output(stderr, bytes(text)) for stderr, text in joined]

    def _pieces(self, data: memoryview) -> Iterator[tuple[bool, memoryview]]:
        while data:
            size = self._bytes_left or _FRAME_HEAD.size - len(self._head)
            piece, data = data[:size], data[size:]
            if self._bytes_left:
                self._bytes_left -= len(piece)
                yield self._stream != _STDOUT, piece
            elif len(piece) == size:
                self._stream, self._bytes_left = _FRAME_HEAD.unpack(self._head + piece)
                self._head = b""
            else:
                self._head += piece
