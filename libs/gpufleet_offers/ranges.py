"""Parses ranges of counts and sizes: `2`, `2..4`, `24GB..`, `..1TB`."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from gpufleet_rpc.errors import quoted

MAX_COUNT = 1_000_000
MAX_TERABYTES = 1024
_GB_IN = {"MB": 1 / 1024, "GB": 1, "TB": 1024, "": 1}


class SpecError(ValueError):
    """What is wrong with one part of a spec, and what to write instead."""


@dataclass(frozen=True, slots=True)
class Range:
    """A range of numbers that includes both ends."""

    low: float = 0
    high: float = math.inf

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high

    def gap_to(self, value: float) -> float:
        return max(self.low - value, value - self.high, 0)

    def in_words(self, unit: str = "") -> str:
        low, high = f"{self.low:.10g}{unit}", f"{self.high:.10g}{unit}"
        if self.high == math.inf:
            return f"at least {low}"
        if self.low == self.high:
            return low
        return f"{low} to {high}" if self.low else f"at most {high}"


def counts(text: str) -> Range:
    return _range(text, _count)


def gigabytes(text: str) -> Range:
    return _range(text, _size)


def _range(text: str, read: Callable[[str], float]) -> Range:
    if dashed := re.fullmatch(r"([0-9]\w*)-([0-9]\w*)", text):
        raise SpecError(f"a range takes two dots. Write {dashed[1]}..{dashed[2]}.")
    if at_least := re.fullmatch(r"([0-9]\w*)\+|>=?([0-9]\w*)", text):
        raise SpecError(f"a minimum ends in two dots. Write `{at_least[1] or at_least[2]}..`.")
    low, dots, high = text.partition("..")
    if not dots:
        return Range(read(text), read(text))
    if not (low or high):
        raise SpecError("a range needs an end. Write `2..`, `..4` or `2..4`.")
    if high.startswith(".") or ".." in high:
        raise SpecError("a range has two dots, once. Write it like 2..4.")
    found = Range(read(low) if low else 0, read(high) if high else math.inf)
    if found.low > found.high:
        raise SpecError(f"the range runs backwards. Write {high}..{low}.")
    return found


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text):
        raise SpecError(f"{quoted(text)} is not a whole number. Write a count like 2 or 2..4.")
    if int(text) > MAX_COUNT:
        raise SpecError(f"the count is too large. Write at most {MAX_COUNT}.")
    return int(text)


def _size(text: str) -> float:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([A-Z]*)", text.upper())
    if match and match[2] in _GB_IN:
        size = float(match[1]) * _GB_IN[match[2]]
        if size > MAX_TERABYTES * 1024:
            raise SpecError(f"the size is too large. Write at most {MAX_TERABYTES}TB.")
        return size
    if match and re.fullmatch(r"[MGT](I|IB)?", match[2]):
        raise SpecError(f"the units are MB, GB and TB. Write {match[1]}{match[2][0]}B.")
    raise SpecError(f"{quoted(text)} is not a size. Write one like 24GB or 24GB..80GB, in MB, GB or TB.")
