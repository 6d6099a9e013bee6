"""Parses and prints YAML scalars as Docker Compose does with go-yaml."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from gpufleet_documents import Dialect

RESET, OVERRIDE = "!reset", "!override"
_WORDS: dict[str, Any] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_NUMBERS: dict[re.Pattern[str], Callable[[str], int | float]] = {
    re.compile(r"-0"): float,
    re.compile(r"[-+]?0[0-7]+"): lambda digits: int(digits, 8),
    re.compile(r"(?i)[-+]?(0|[1-9][0-9]*|0x[0-9a-f]+|0o[0-7]+|0b[01]+)"): lambda digits: int(digits, 0),
    re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?"): float,
}
_LONGEST_NUMBER = 400


def _resolve(written: str) -> Any:
    if written in _WORDS:
        return _WORDS[written]
    if written[0] != "_" and len(written) <= _LONGEST_NUMBER:
        digits = written.replace("_", "")
        for pattern, convert in _NUMBERS.items():
            if pattern.fullmatch(digits) and _fits(number := convert(digits)):
                return number
    return written


def _fits(number: int | float) -> bool:
    return math.isfinite(number) if isinstance(number, float) else -(2**63) <= number < 2**64


def printed(value: str | int | float | bool) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, float):
        return str(value)
    exact = Decimal(repr(value)).normalize()
    if -4 <= exact.adjusted() < 6:
        return f"{exact:f}"
    return f"{exact.scaleb(-exact.adjusted()):f}e{exact.adjusted():+03}"


COMPOSE_YAML = Dialect((RESET, OVERRIDE), _resolve)
