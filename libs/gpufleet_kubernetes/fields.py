"""Reads fields from Kubernetes objects without trusting their shape.

What has the wrong type reads as absent.
"""

from collections.abc import Mapping
from typing import Any

Object = Mapping[str, Any]
_MAX_TEXT = 317  # The longest label key.


def section(value: object, *keys: str) -> Object:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value if isinstance(value, Mapping) else {}


def entries(parent: Object, key: str) -> list[Object]:
    value = parent.get(key)
    return [item for item in value if isinstance(item, Mapping)] if isinstance(value, list) else []


def text(value: object) -> str:
    """YAML reads an unquoted `8` or `true` as no string, so those are spelt out again."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        return ""
    spelt = str(value).strip()[:_MAX_TEXT]
    return spelt if spelt.isprintable() else "".join(filter(str.isprintable, spelt))


def texts(value: Object) -> dict[str, str]:
    """Without the empty ones, which CoreWeave writes on nodes that have no GPU."""
    return {text(key): spelt for key, item in value.items() if (spelt := text(item))}


def name_of(item: Object) -> str:
    """As kubectl writes it: `name`, or `namespace/name`."""
    metadata = section(item, "metadata")
    return "/".join(filter(None, (text(metadata.get("namespace")), text(metadata.get("name")))))
