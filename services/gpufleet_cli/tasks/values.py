"""Reads the single values of a task file, as dstack spells them."""

import re
from collections.abc import Mapping
from datetime import timedelta

from gpufleet_documents import Node
from gpufleet_rpc.errors import FailedPreconditionError, quoted

Fields = dict[str, Node]

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 24 * 3600, "w": 7 * 24 * 3600}
_MAX_SECONDS = 10 * 365 * 24 * 3600
# dstack reads YAML 1.1, which has more words for these than 1.2 has.
_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_REFERENCE = re.compile(r"(\$?)\$\{\{([^{}]{0,200})\}\}")


def refusal(node: Node, message: str) -> FailedPreconditionError:
    """An error at the node's key."""
    return (node.key or node).place.error(message)


def warning(node: Node, message: str) -> str:
    return f"{(node.key or node).place}: {message}"


def any_text(node: Node, what: str) -> str:
    """Text of any number of lines. An error never quotes it, since it may be a secret."""
    if isinstance(node.value, dict):
        raise node.place.error(f"{what} must be text. If it holds `: `, put it in quotes.")
    if node.value is None or isinstance(node.value, list):
        raise node.place.error(f"{what} must be text, and this is {'a list' if node.value else 'empty'}.")
    if re.search("[\0\ud800-\udfff]", node.written):
        raise node.place.error(f"{what} holds a character that no program can be given.")
    return node.written


def name(node: Node) -> str:
    if not node.text().strip():
        raise node.expected("a name")
    return node.text()


def as_switch(node: Node) -> bool | None:
    return _SWITCH.get(node.written.lower())


def switch(node: Node) -> bool:
    if (value := as_switch(node)) is None:
        raise node.expected("true or false")
    return value


def duration(node: Node) -> timedelta:
    found = re.fullmatch(r"([0-9]{1,10}) *([smhdw]?)", node.written)
    if not found or (seconds := int(found[1]) * _SECONDS[found[2]]) > _MAX_SECONDS:
        raise node.expected("a time of up to ten years with one unit, such as 90m, 2h or 1d")
    return timedelta(seconds=seconds)


def interpolated(node: Node, text: str, known: Mapping[str, str]) -> str:
    """Fills in each `${{ NAME }}` of the node's text. `$${{ NAME }}` stands for itself, less a dollar."""

    def value(reference: re.Match[str]) -> str:
        wanted = reference[2].strip()
        if reference[1]:
            return reference[0][1:]
        if wanted in known:
            return known[wanted]
        space, _, variable = wanted.partition(".")
        advice = {
            "secrets": f"gpufleet keeps no secrets. Export {variable}, and list it under `env`.",
            "env": "It works only in `registry_auth`, for a variable that is listed under `env`.",
        }.get(space, "To keep it as it is, put another `$` before it.")
        raise node.place.error(f"{quoted(reference[0])} has no value here. {advice}")

    return _REFERENCE.sub(value, text)
