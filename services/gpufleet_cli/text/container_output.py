"""Prints containers' output: byte for byte in a pipe, and sanitized on a terminal."""

import codecs
import os
import re
import sys
from collections.abc import Collection

from gpufleet.common.v1.container_pb2 import LogChunk
from gpufleet_rpc.errors import printable

_LONGEST_LINE = 2**16
# Escape sequences for colours and cursor moves are common, so they are dropped rather than replaced.
_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Printer:
    """Writes containers' output. With several `names` or a `width`, lines start with the container's name."""

    def __init__(self, names: Collection[str] = (), *, width: int = 0, to_stderr: bool = False) -> None:
        self._width = max(map(len, names)) if len(names) > 1 else width
        self._to_stderr = to_stderr
        self._streams: dict[tuple[str, bool], _Stream] = {}

    def print(self, chunk: LogChunk) -> None:
        key = chunk.container, chunk.stderr
        if key not in self._streams:
            label = f"{printable(chunk.container):{self._width}} | " if self._width else ""
            self._streams[key] = _Stream(
                (sys.stderr if chunk.stderr or self._to_stderr else sys.stdout).fileno(), label.encode()
            )
        self._streams[key].write(chunk.data)

    def close(self) -> None:
        for stream in self._streams.values():
            stream.write(b"", is_last=True)


class _Stream:
    def __init__(self, descriptor: int, label: bytes) -> None:
        self._descriptor = descriptor
        self._label = label
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace") if os.isatty(descriptor) else None
        self._unfinished = b""

    def write(self, data: bytes, *, is_last: bool = False) -> None:
        if self._decoder:
            text = _CONTROL.sub("\ufffd", _SEQUENCE.sub("", self._decoder.decode(data, is_last)))
            # A carriage return would let a container overwrite its label.
            data = (re.sub(r"\r\n?", "\n", text) if self._label else text).encode()
        data = self._labelled(data, is_last) if self._label else data
        while data:
            data = data[os.write(self._descriptor, data) :]

    def _labelled(self, data: bytes, is_last: bool) -> bytes:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if self._unfinished and (is_last or len(self._unfinished) > _LONGEST_LINE):
            lines, self._unfinished = [*lines, self._unfinished], b""
        return b"".join(b"%b%b\n" % (self._label, line) for line in lines)
