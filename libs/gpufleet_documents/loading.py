"""Loads YAML and JSON files as plain values or as nodes.

JSON is YAML too, but its own parser is hundreds of times faster.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from gpufleet_documents.decoding import place_after, read_text
from gpufleet_documents.nodes import MAX_DEPTH, PLAIN_YAML, Dialect, Node, Place
from gpufleet_rpc.errors import FailedPreconditionError, quoted

_Document = TypeVar("_Document")
DEFAULT_MAX_BYTES = 2**20
# Up to this size, what is not good JSON is read again as YAML, which allows more and knows every place.
_MAX_SECOND_READING = 100_000
_VISIBLE = re.compile(r"\S")


def load(path: Path, *, max_bytes: int = DEFAULT_MAX_BYTES) -> Any:
    """The file's one document. Keys are always text, and so are dates."""
    return _only(path, load_all(path, max_bytes=max_bytes))


def load_all(path: Path, *, max_bytes: int = DEFAULT_MAX_BYTES) -> list[Any]:
    """Every document that is not empty."""
    text = read_text(path, max_bytes)
    if text.lstrip().startswith(("{", "[")):
        try:
            return list(_json_documents(text))
        except (ValueError, RecursionError) as error:
            if len(text) > _MAX_SECOND_READING:
                raise _explained(path, text, error) from None
    return [node.plain() for node in _yaml_documents(path, text)]


def load_node(path: Path, *, max_bytes: int = DEFAULT_MAX_BYTES) -> Node:
    """The file's one document, for checking against a schema."""
    return _only(path, _yaml_documents(path, read_text(path, max_bytes)))


def load_nodes(path: Path, dialect: Dialect, *, max_bytes: int = DEFAULT_MAX_BYTES) -> list[Node]:
    """Every document that is not empty, for checking against a schema."""
    return _yaml_documents(path, read_text(path, max_bytes), dialect)


def _only(path: Path, documents: list[_Document]) -> _Document:
    if not documents:
        raise Place(path, 1, 1).error("The file is empty.")
    if len(documents) > 1:
        raise FailedPreconditionError(
            f"{path} holds {len(documents)} documents. Give each a file of its own."
        )
    return documents[0]


def _yaml_documents(path: Path, text: str, dialect: Dialect = PLAIN_YAML) -> list[Node]:
    from gpufleet_documents import yaml_text

    return [node for node in yaml_text.parse(path, text, dialect) if node.value is not None]


def _json_documents(text: str) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(object_pairs_hook=_without_duplicates), 0
    while start := _VISIBLE.search(text, end):
        document, end = decoder.raw_decode(text, start.start())
        _check_depth(document)
        yield document


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {quoted(key)} is given twice")
    return fields


def _check_depth(document: Any) -> None:
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(MAX_DEPTH + 1):
        children = (parent.values() if type(parent) is dict else parent for parent in level)
        level = [child for values in children for child in values if type(child) in (dict, list)]
    if level:
        raise RecursionError


def _explained(path: Path, text: str, error: Exception) -> FailedPreconditionError:
    if isinstance(error, json.JSONDecodeError):
        return place_after(path, text[: error.pos]).error(f"This is not valid JSON: {error.msg}.")
    reason = f"it is nested more than {MAX_DEPTH} deep" if isinstance(error, RecursionError) else error
    return FailedPreconditionError(f"Cannot read {path}: {reason}.")
