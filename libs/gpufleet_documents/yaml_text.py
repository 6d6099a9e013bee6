"""Parses YAML 1.2 into nodes.

It works from the parser's events, so that limits apply before memory is spent.
"""

import functools
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import Reader, ReaderError

from gpufleet_documents.decoding import place_after
from gpufleet_documents.nodes import MAX_DEPTH, Dialect, Node, Place
from gpufleet_rpc.errors import FailedPreconditionError, quoted

_MAX_ALIASED_VALUES = 100_000
_CORE_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|map|seq)")
_CORE_SCHEMA: dict[re.Pattern[str], Callable[[str], Any]] = {
    re.compile(r"|~|null|Null|NULL"): lambda _: None,
    re.compile(r"true|True|TRUE|false|False|FALSE"): lambda text: text.lower() == "true",
    re.compile(r"[-+]?[0-9]{1,100}"): int,
    re.compile(r"0o[0-7]{1,100}|0x[0-9a-fA-F]{1,100}"): lambda text: int(text, 0),
    re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?"): float,
    re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)"): lambda text: float(text.replace(".", "")),
}


def parse(path: Path, text: str, dialect: Dialect) -> list[Node]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(_Builder(path, _events(text), dialect).documents())
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        if (index := text.find("\xa0", 0, mark.index + 1)) >= 0:
            raise place_after(path, text[:index]).error(
                "Replace this no-break space with a plain one."
            ) from None
        is_tab = text[mark.index : mark.index + 1] == "\t"
        problem = "indent with spaces, not tabs" if is_tab else error.problem or error.context
        raise _place(path, mark).error(f"This is not valid YAML: {problem}.") from None
    except ReaderError as error:
        raise place_after(path, text[: error.position]).error("This is a control character.") from None
    except (AssertionError, ValueError, OverflowError):
        # How the parser refuses an unknown %YAML version, and an escape beyond Unicode.
        raise FailedPreconditionError(f"{path} is not valid YAML 1.2.") from None


def _events(text: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    if "\t" in text:
        yaml.Reader = _TabReader
    return yaml.parse(text)


class _TabReader(Reader):
    """YAML takes a tab for a space anywhere but in a line's indentation, which the scanner does not know.

    It looks ahead with `peek` and takes text with `prefix`, so a tab within a value stays one.
    """

    def peek(self, index: int = 0) -> str:
        character: str = super().peek(index)
        return " " if character == "\t" and self._spaced[self.pointer + index] == " " else character

    @functools.cached_property
    def _spaced(self) -> str:
        return re.sub(r"[^ \t\n].*", lambda rest: rest[0].replace("\t", " "), self.buffer)


@dataclass(frozen=True)
class _Anchor:
    node: Node
    values: int
    height: int


class _Builder:
    def __init__(self, path: Path, stream: Iterator[Any], dialect: Dialect) -> None:
        self._path = path
        self._stream = stream
        self._dialect = dialect
        self._anchors: dict[str, _Anchor] = {}
        self._values = self._aliased_values = self._deepest = 0

    def documents(self) -> Iterator[Node]:
        for event in self._stream:
            if isinstance(event, events.NodeEvent):
                self._anchors.clear()
                yield self._node(event, 0)

    def _node(self, event: Any, depth: int) -> Node:
        place = _place(self._path, event.start_mark)
        if isinstance(event, events.AliasEvent):
            return self._aliased(event.anchor, place, depth)
        tag = event.tag if event.tag in self._dialect.tags else ""
        if event.tag and not tag and not _CORE_TAG.fullmatch(event.tag):
            raise place.error(
                f"The tag {quoted(event.tag)} is not supported. If it is text, put it in quotes."
            )
        values_before, deepest_before, self._deepest = self._values, self._deepest, depth
        self._count(place, 1, depth)
        if isinstance(event, events.ScalarEvent):
            node = Node(self._scalar(event, tag), place, event.value, tag=tag)
        elif isinstance(event, events.SequenceStartEvent):
            node = Node(self._children(depth), place, tag=tag)
        else:
            node = Node(_paired(self._children(depth)), place, tag=tag)
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(node, self._values - values_before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _scalar(self, event: Any, own_tag: str) -> Any:
        is_text = event.tag.endswith(("!", "str")) if event.tag and not own_tag else event.style
        return event.value if is_text else (self._dialect.resolve or _resolve)(event.value)

    def _children(self, depth: int) -> list[Node]:
        children = []
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            children.append(self._node(event, depth + 1))
        return children

    def _aliased(self, name: str, place: Place, depth: int) -> Node:
        if not (anchor := self._anchors.get(name)):
            raise place.error(
                f"No finished anchor is called {quoted(name)}. If it is text, put it in quotes."
            )
        self._aliased_values += anchor.values
        if self._aliased_values > _MAX_ALIASED_VALUES:
            raise place.error(f"The aliases expand to more than {_MAX_ALIASED_VALUES:,} values.")
        self._count(place, anchor.values, depth + anchor.height)
        return replace(anchor.node, place=place)

    def _count(self, place: Place, values: int, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise place.error(f"This is nested more than {MAX_DEPTH} deep.")
        self._values += values
        self._deepest = max(self._deepest, depth)


def _resolve(text: str) -> Any:
    for pattern, convert in _CORE_SCHEMA.items():
        if pattern.fullmatch(text):
            return convert(text)
    return text


def _paired(children: list[Node]) -> dict[str, Node]:
    fields: dict[str, Node] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if isinstance(key.value, dict | list):
            raise key.place.error("A key must be text. If this is a value, put it in quotes.")
        if first := fields.get(key.written):
            line = (first.key or first).place.line
            raise key.place.error(f"The key {quoted(key.written)} is already on line {line}. Keep one.")
        fields[key.written] = Node(value.value, value.place, value.written, key, value.tag)
    if merge := fields.pop("<<", None):
        for source in merge.value if isinstance(merge.value, list) else [merge]:
            if not isinstance(source.value, dict):
                raise source.expected("a map to merge")
            fields = source.value | fields
    return fields


def _place(path: Path, mark: Any) -> Place:
    return Place(path, mark.line + 1, mark.column + 1)
