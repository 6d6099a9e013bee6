"""Represents parsed values with their source positions, so that errors can point at them."""

import difflib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpufleet_rpc.errors import FailedPreconditionError, quoted

MAX_DEPTH = 100


@dataclass(frozen=True, slots=True)
class Dialect:
    """How one kind of file departs from YAML 1.2."""

    # Its own tags, such as `!reset`.
    tags: Collection[str] = ()
    # The value of a scalar without quotes.
    resolve: Callable[[str], Any] | None = None


PLAIN_YAML = Dialect()


@dataclass(frozen=True, slots=True)
class Place:
    """A position in a file, for error messages."""

    path: Path
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}:{self.column}"

    def error(self, message: str) -> FailedPreconditionError:
        return FailedPreconditionError(f"{self}: {message}")


@dataclass(frozen=True, slots=True)
class Node:
    """A parsed value with its position, and accessors that check its type."""

    value: "dict[str, Node] | list[Node] | str | int | float | bool | None"
    place: Place
    # A scalar as it was spelt.
    written: str = ""
    # The key that it stands under, if any.
    key: "Node | None" = None
    # One of its dialect's tags, if any.
    tag: str = ""

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {name: node.plain() for name, node in self.value.items()}
        return [node.plain() for node in self.value] if isinstance(self.value, list) else self.value

    def fields(self, known: Collection[str]) -> "dict[str, Node]":
        """The keys that have a value. An unknown key is refused."""
        if not isinstance(self.value, dict):
            raise self.expected("a map of `key: value` lines")
        for name, node in self.value.items():
            if name not in known:
                advice = suggestion(name, known) or f"The keys here are {', '.join(known)}."
                raise (node.key or node).place.error(f"Unknown key {quoted(name)}. {advice}")
        return {name: node for name, node in self.value.items() if node.value is not None}

    def items(self) -> "list[Node]":
        if not isinstance(self.value, list):
            raise self.expected("a list, with `- ` before each item")
        return self.value

    def text(self) -> str:
        """A number counts as the text that spells it, so that a user may be called 1001."""
        if self.value is None or isinstance(self.value, dict | list):
            raise self.expected("text")
        if not self.written.isprintable():
            raise self.expected("one line of printable text")
        return self.written

    def integer(self, least: int, most: int, otherwise: str = "") -> int:
        is_spelt = self.written.isascii() and self.written.isdigit() and len(self.written) < 20
        number = int(self.written) if is_spelt else self.value
        if type(number) is not int or not least <= number <= most:
            raise self.expected(f"a whole number from {least} to {most}{otherwise}")
        return number

    def flag(self) -> bool:
        if not isinstance(self.value, bool):
            raise self.expected("true or false")
        return self.value

    def expected(self, what: str, advice: str = "") -> FailedPreconditionError:
        subject = f"`{self.key.written}`" if self.key else "This"
        kinds: dict[type, str] = {dict: "a map", list: "a list", type(None): "empty"}
        found = kinds.get(type(self.value)) or quoted(self.written)
        return self.place.error(f"{subject} must be {what}, not {found}. {advice}".strip())


def suggestion(word: str, choices: Collection[str]) -> str:
    """A question that names the closest choice, or nothing."""
    closest = difflib.get_close_matches(word[:100].lower(), list(choices), n=1)
    return f"Did you mean `{closest[0]}`?" if closest else ""
