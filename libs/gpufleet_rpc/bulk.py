"""Keeps the messages of a stream of bytes as they are on the wire.

protobuf copies a message's bytes five times between parsing it and sending it on, which doubles the cost of a
relay. Such a stream's messages have their `data` as field 1, and most have nothing else.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

_TAG = b"\x0a"
_LONGEST_HEAD = 5

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Data:
    """Stands in for a message that has nothing but `data`."""

    __slots__ = ("_start", "_wire")

    def __init__(self, wire: bytes, start: int) -> None:
        self._wire, self._start = wire, start
        _keep_freed_memory()

    @classmethod
    def of(cls, data: bytes | memoryview) -> "Data":
        head = _head(len(data))
        return cls(b"".join((head, data)), len(head))

    @classmethod
    def parse(cls, wire: bytes) -> "Data | None":
        """None if the message has anything else."""
        for start in range(2, min(len(wire), _LONGEST_HEAD) + 1):
            if len(head := _head(len(wire) - start)) == start and wire.startswith(head):
                return cls(wire, start)
        return None

    @property
    def data(self) -> memoryview:
        return memoryview(self._wire)[self._start :]

    def SerializeToString(self) -> bytes:
        return self._wire


class Parser:
    """Stands in for a type of message, and gives a `Data` wherever it can."""

    def __init__(self, message_type: Any) -> None:
        self._message_type = message_type
        self._has_data = message_type.DESCRIPTOR.fields_by_number[1].name == "data"

    def FromString(self, wire: bytes) -> Any:
        return (self._has_data and Data.parse(wire)) or self._message_type.FromString(wire)


def takes_data(method: _Method) -> _Method:
    """Marks a server's method whose requests after the first may be given to it as `Data`."""
    vars(method)["takes_data"] = True
    return method


@functools.cache
def _keep_freed_memory() -> None:
    """glibc gives freed memory back beyond twice the largest block that it has freed.

    With no block larger than a message, each message would be paged in anew.
    """
    bytes(2**22)


def _head(size: int) -> bytes:
    head = bytearray(_TAG)
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes(head) + bytes([size])
