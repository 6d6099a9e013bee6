"""Takes values out of what a tool or the kernel printed. What makes no sense is None."""

import json
import re
from collections.abc import Iterator

JSON_START = re.compile(r'\{\s*"|\[\s*(?:\{\s*"|\])')
_MAX_DOCUMENTS = 1000
_MAX_TEXT = 200
_UNKNOWN = frozenset({"", "n/a", "na", "none", "null", "unknown", "not supported", "unknown error", "error"})
_BYTES_IN = {"b": 1, "kb": 2**10, "mb": 2**20, "gb": 2**30, "tb": 2**40}


def json_documents(output: str) -> Iterator[object]:
    """The JSON amid a tool's warnings. It ends at a broken document, whose pieces would pass for wholes."""
    position = 0
    for _ in range(_MAX_DOCUMENTS):
        start = JSON_START.search(output, position)
        if start is None:
            return
        try:
            document, position = json.JSONDecoder(strict=False).raw_decode(output, start.start())
        except (ValueError, RecursionError):
            return
        yield document


def dig(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def text(value: object) -> str | None:
    if not isinstance(value, str):
        return None
    printable = "".join(filter(str.isprintable, value.strip()[:_MAX_TEXT]))
    return None if printable.strip("[]").lower() in _UNKNOWN else printable


def number(value: object, base: int = 10, bits: int = 32) -> int | None:
    """A whole number that fits an unsigned field."""
    if isinstance(value, str):
        try:
            value = int(value, base)
        except ValueError:
            return None
    return value if type(value) is int and 0 <= value < 2**bits else None


def mebibytes(size: object, unit: object = None) -> int | None:
    """A size such as `65520` or `96 GiB`. Vendors write MB and mean MiB. No device has zero."""
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?([a-z]*)", str(size).lower())
    scale = match and _BYTES_IN.get((match[2] or text(unit) or "mb").lower().replace("i", ""))
    return (number(int(float(match[1]) * scale) >> 20) or None) if match and scale else None


def serial(value: object) -> str | None:
    """A 64-bit id in hex. Hardware without one says zero, and hardware that is gone says all ones."""
    bits = number(value, 16, bits=64)
    return f"{bits:016x}" if bits and bits != 2**64 - 1 else None


def numbered(names: list[str], prefix: str) -> dict[int, str]:
    """The names such as `accel3`, by their number."""
    return {int(name[len(prefix) :]): name for name in names if re.fullmatch(f"{prefix}[0-9]{{1,9}}", name)}
