"""Parses files of `NAME=value` lines: `.env`, and those that `env_file` names."""

import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path

from gpufleet_compose.context import Context
from gpufleet_compose.interpolation import checked, substitute
from gpufleet_documents import Place

_SKIPPED = re.compile(r"(?:\s++|#.*+)*+")
_STATEMENT = re.compile(
    r"""(?:export[^\S\n]++)?(?P<name>[\w.\[\]-]++)[^\S\n]*+
    (?: $ | [=:][^\S\n]*+
        (?: '(?P<single>(?:[^'\\]|\\[\s\S])*+)' | "(?P<double>(?:[^"\\]|\\[\s\S])*+)" | (?!['"])(?P<bare>.*) )
    )""",
    re.VERBOSE | re.MULTILINE,
)
_ESCAPE = re.compile(r"\\(0[0-3][0-7]{2}|[\s\S])")
_ESCAPED = dict(zip('abfnrtv"\\', '\a\b\f\n\r\t\v"\\', strict=True)) | {"$": "$$"}


def read(path: Path, variables: Mapping[str, str], context: Context) -> dict[str, str]:
    """A value may use `variables`, and after them the lines above it."""
    content = context.read(path)
    found: dict[str, str] = {}
    known = ChainMap(variables, found)  # type: ignore[arg-type]
    line, counted, done = 1, 0, 0
    while (start := _end_of_comments(content, done)) < len(content):
        line, counted = line + content.count("\n", counted, start), start
        place = Place(path, line, 1)
        if not (statement := _STATEMENT.match(content, start)):
            raise place.error("This is not a `NAME=value` line. Check its name, and close its quotes.")
        name, done = statement["name"], statement.end()
        if (template := _template(statement)) is not None:
            found[name] = substitute(template, place, known, context)
        elif name in variables:
            found[name] = checked(variables[name], place)
    return found


def read_raw(path: Path, variables: Mapping[str, str], context: Context) -> dict[str, str]:
    """As `docker run --env-file` does: quotes and dollars are plain text."""
    found = {}
    for number, line in enumerate(context.read(path).split("\n"), 1):
        place = Place(path, number, 1)
        name, equals, value = line.lstrip().partition("=")
        if name.startswith("#") or not line.strip():
            continue
        if not re.fullmatch(r"\S+", name):
            raise place.error("This is not a `NAME=value` line. Check its name.")
        if equals or name in variables:
            found[name] = checked(value if equals else variables[name], place)
    return found


def _end_of_comments(content: str, start: int) -> int:
    skipped = _SKIPPED.match(content, start)
    return skipped.end() if skipped else start


def _template(statement: re.Match[str]) -> str | None:
    if statement["single"] is not None:
        return _ESCAPE.sub(
            lambda escape: "'" if escape[1] == "'" else escape[0], statement["single"]
        ).replace("$", "$$")
    if statement["double"] is not None:
        return _ESCAPE.sub(_unescaped, statement["double"])
    return statement["bare"] and statement["bare"].partition(" #")[0].rstrip()


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 8)) if len(escape[1]) > 1 else _ESCAPED.get(escape[1], escape[0])
