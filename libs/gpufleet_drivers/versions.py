"""Parses and compares versions and version ranges, such as `>=570`, `>=535,<580` and `535..570`."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpufleet_rpc.errors import InvalidArgumentError, quoted

# Without trailing zeros, so that 12 and 12.0 are equal, and tuples compare as versions do.
Version = tuple[int, ...]

NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,9}){0,5}"
COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}
_MAX_LENGTH = 256


def numbers(text: str) -> Version:
    """Of the version that the text starts with, such as `1.21.0-abc`. Empty if it starts with none."""
    parts = list(_parts(text))
    while parts[1:] and not parts[-1]:
        parts.pop()
    return tuple(parts)


def cuda_text(version: Version) -> str:
    return ".".join(map(str, (*version, 0)[:2]))


def parse_cuda(text: str) -> Version:
    """A patch release needs no newer driver, so 12.8.1 is 12.8."""
    if not re.fullmatch(r"[1-9][0-9]?(\.[0-9]{1,2}(\.[0-9]{1,4})?)?", text.strip()):
        raise InvalidArgumentError(f"{quoted(text)} is not a CUDA version. Write one like 12.8.")
    return numbers(cuda_text(numbers(text.strip())))


@dataclass(frozen=True, slots=True)
class VersionRange:
    """A range of versions.

    A bound is compared only as far as it is written, so `<=570` includes 570.172.08 and `>570` excludes it.
    """

    text: str
    bounds: tuple[tuple[str, tuple[int, ...]], ...]

    def __contains__(self, version: str) -> bool:
        parts = _parts(version)
        return bool(parts) and all(
            COMPARISONS[sign]((*parts, *[0] * len(bound))[: len(bound)], bound) for sign, bound in self.bounds
        )


def parse_range(text: str) -> VersionRange:
    clauses = text.split(",") if len(text) <= _MAX_LENGTH else [""]
    bounds = tuple(bound for clause in clauses for bound in _bounds(clause.strip(), text))
    return VersionRange(" ".join(text.split()), bounds)


def _bounds(clause: str, whole: str) -> list[tuple[str, tuple[int, ...]]]:
    if compared := re.fullmatch(rf"(>=|<=|!=|>|<|==?|) *({NUMBER})", clause):
        return [(compared[1] if compared[1] in COMPARISONS else "=", _parts(compared[2]))]
    ends = re.fullmatch(rf"({NUMBER})? *\.\. *({NUMBER})?", clause)
    if not ends or not any(ends.groups()):
        raise InvalidArgumentError(
            f"{quoted(whole)} is not a range of driver versions. "
            "Write one like `>=570`, `>=535,<580`, `535..570` or `570`."
        )
    low, high = (_parts(end or "") for end in ends.groups())
    if high and low[: len(high)] > high:
        raise InvalidArgumentError(f"The range {quoted(whole)} runs backwards. Write `{ends[2]}..{ends[1]}`.")
    return [(sign, end) for sign, end in ((">=", low), ("<=", high)) if end]


def _parts(text: str) -> tuple[int, ...]:
    found = re.match(NUMBER, text)
    return tuple(map(int, found[0].split("."))) if found else ()
