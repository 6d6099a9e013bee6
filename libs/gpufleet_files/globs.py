"""Reads ignore files, and translates the parts that Git's and Docker's patterns share."""

import codecs
import os
import re
from collections.abc import Iterator

from gpufleet_files.scanning import unreadable

_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
_MEMBER = re.compile(r"\[:(\w+):\]|(\\.|.)(?:-(\\.|.))?", re.DOTALL)


def read(path: bytes) -> bytes | None:
    """As UTF-8 with plain line ends, however an editor has saved it. None if it is no file."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise unreadable(path, error) from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", errors="replace").encode()
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n" if b"\n" in data else b"\r", b"\n")


def tokens(pattern: str, stars: str, negations: str) -> Iterator[str]:
    """Runs of stars, sets in brackets, escaped characters and single ones."""
    member = r"(?:\[:\w+:\]|\\.|[^\]\\])"
    token = rf"{stars}|\[[{re.escape(negations)}]?+(?:\]|{member}){member}*+\]|\\.|."
    return (found[0] for found in re.finditer(token, pattern, re.DOTALL))


def regex(token: str, negations: str) -> str:
    """For any token but `**`. Raises ValueError for half of one."""
    if token in ("[", "\\"):
        raise ValueError(token)
    if token[0] == "[":
        is_negated = token[1] in negations
        members = "".join(map(_member, _MEMBER.finditer(token[1 + is_negated : -1])))
        return f"[{'^' * is_negated}{members}]"
    return {"*": "[^/]*", "?": "[^/]"}.get(token) or re.escape(token[-1])


def _member(found: re.Match[str]) -> str:
    name, first, last = found.groups()
    if name:
        if name not in _CLASSES:
            raise ValueError(name)
        return _CLASSES[name]
    return re.escape(first[-1]) + (f"-{re.escape(last[-1])}" if last and last[-1] > first[-1] else "")
