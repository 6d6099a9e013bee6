"""Splits a command string into arguments, as Docker Compose does. No shell reads it."""

import re

from gpufleet_compose.values import items, spelt
from gpufleet_documents import Node

_PIECE = re.compile(
    r"""(?P<space>[ \t\r\n]++)
    | '(?P<single>[^']*+)'
    | "(?P<double>(?:[^"\\]|\\.)*+)"
    | (?P<bare>\\. | `[^`]*+` | \$\([^()]*+\) | [^ \t\r\n'"\\`;&|<>()])
    | (?P<stray>.)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t"}


def words(node: Node) -> list[str]:
    return [spelt(item) for item in items(node)] if isinstance(node.value, list) else _split(node)[0]


def cut_at(node: Node) -> str:
    """The shell's operator at which the command ends, if it has one."""
    return "" if isinstance(node.value, list) else _split(node)[1]


def _split(node: Node) -> tuple[list[str], str]:
    found: list[list[str]] = [[]]
    operator = ""
    for piece in _PIECE.finditer(spelt(node)):
        if operator := piece["stray"] or "":
            if operator not in ";&|<>":
                raise node.place.error(_complaint(operator))
            if operator == ">" and "".join(found[-1])[:1].isdigit():
                # It is the descriptor in `2>`.
                found.pop()
            break
        if piece["space"]:
            found.append([])
        elif piece["single"] is not None:
            found[-1].append(piece["single"])
        else:
            found[-1].append(_ESCAPE.sub(_unescaped, piece["bare"] or piece["double"]))
    return ["".join(word) for word in found if word], operator


def _unescaped(escape: re.Match[str]) -> str:
    return _ESCAPED.get(escape[1], escape[1])


def _complaint(character: str) -> str:
    if character in "'\"`\\":
        return "This command ends inside quotes, or with a backslash. Finish it, or write it as a list."
    return f"No shell reads this command, so `{character}` cannot work. Quote it, or write sh -c '...'."
