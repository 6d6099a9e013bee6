"""Converts sizes, durations and CPU counts to the Engine's units."""

import re
import struct
from decimal import Decimal

from gpufleet_compose.values import MAX_INTEGER, text
from gpufleet_documents import Node

_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}"
_SIZE = re.compile(rf"({_NUMBER}) ?(?:([kmgtp])(?:i?b)?|b)?")
SECOND = 10**9
_NANOSECONDS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": SECOND, "m": 60 * SECOND}
_NANOSECONDS |= {"h": 3600 * SECOND, "d": 86_400 * SECOND, "w": 604_800 * SECOND}
_SPAN = re.compile(rf"({_NUMBER})({'|'.join(_NANOSECONDS)})")
_MAX_CPUS = 100_000


def size(node: Node) -> int:
    if found := _SIZE.fullmatch(text(node).lower()):
        count = int(float(found[1]) * 1024 ** " kmgtp".index(found[2] or " "))
        if count <= MAX_INTEGER:
            return count
    raise node.expected("a size such as 512m or 16gb")


def size_or_unlimited(node: Node) -> int:
    return -1 if text(node) == "-1" else size(node)


def nanoseconds(node: Node) -> int:
    given = text(node)
    if given == "0":
        return 0
    if 0 < len(given) < 100 and not _SPAN.sub("", given):
        total = sum(int(Decimal(number) * _NANOSECONDS[unit]) for number, unit in _SPAN.findall(given))
        if total <= MAX_INTEGER:
            return total
    raise node.expected("a duration such as 30s or 1m30s, of at most 100d")


def seconds(node: Node) -> int:
    return nanoseconds(node) // SECOND


def nano_cpus(node: Node) -> int:
    if not re.fullmatch(_NUMBER, text(node)) or float(text(node)) > _MAX_CPUS:
        raise node.expected("a number of CPUs such as 4 or 0.5")
    # Docker Compose multiplies in single precision.
    return int(_single(_single(float(text(node))) * 1e9))


def _single(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])
