"""Normalizes keys that have a short and a long syntax, so that files merge whichever they use."""

from collections.abc import Callable
from dataclasses import replace

from gpufleet_compose.values import Fields, entries, items, spelt
from gpufleet_documents import Node


def as_list(node: Node) -> Node:
    return node if isinstance(node.value, list) else replace(node, value=[replace(node, tag="")])


def _as_map(read: Callable[[Node], Fields]) -> Callable[[Node], Node]:
    return lambda node: node if isinstance(node.value, dict) else replace(node, value=read(node))


def _assignments(node: Node) -> Fields:
    # The usual message would quote the value, which may be a secret.
    if not isinstance(node.value, list):
        raise node.place.error("This must be a map, or a list with `- ` before each NAME=value.")
    found = {}
    for item in node.value:
        if not isinstance(item.value, str) or item.value[:1] in ("", "="):
            raise item.place.error("This must be NAME=value. If it holds `: `, put all of it in quotes.")
        name, equals, value = item.value.partition("=")
        key = Node(name, item.place, item.written.partition("=")[0])
        found[name] = Node(value if equals else None, item.place, item.written, key, item.tag)
    return found


def _names(node: Node) -> Fields:
    return {spelt(item): Node({}, item.place, key=item, tag=item.tag) for item in items(node)}


def _dependencies(node: Node) -> Node:
    if isinstance(node.value, dict):
        return node
    defaults = {"condition": Node("service_started", node.place), "required": Node(True, node.place)}
    return replace(node, value={name: replace(child, value=defaults) for name, child in _names(node).items()})


def _hosts(node: Node) -> Node:
    if not isinstance(node.value, dict):
        return node
    lines = [
        replace(address, value=f"{name}={spelt(address)}")
        for name, addresses in node.value.items()
        for address in items(as_list(addresses))
    ]
    return replace(node, value=lines)


def _build(node: Node) -> Node:
    if not isinstance(node.value, dict):
        return replace(node, value={"context": replace(node, tag="")})
    return _shaped(node, _BUILD_SHAPES)


_ASSIGNMENTS = _as_map(_assignments)
_SHAPES: dict[str, Callable[[Node], Node]] = {
    **dict.fromkeys(("annotations", "environment", "labels", "sysctls"), _ASSIGNMENTS),
    **dict.fromkeys(("dns", "dns_search", "env_file", "label_file", "tmpfs"), as_list),
    "build": _build,
    "depends_on": _dependencies,
    "extra_hosts": _hosts,
    "networks": _as_map(_names),
}
_BUILD_SHAPES: dict[str, Callable[[Node], Node]] = {
    **dict.fromkeys(("additional_contexts", "args", "labels"), _ASSIGNMENTS),
    "extra_hosts": _hosts,
}


def assignments(node: Node) -> Node:
    return _ASSIGNMENTS(node)


def unified(document: Node) -> Node:
    sections = dict(entries(document))
    for section in sections.keys() & {"services", "networks", "volumes"}:
        members = {name: _shaped(child, _SHAPES) for name, child in entries(sections[section]).items()}
        sections[section] = replace(sections[section], value=members)
    return replace(document, value=sections)


def _shaped(node: Node, shapes: dict[str, Callable[[Node], Node]]) -> Node:
    shaped = {
        key: shapes[key](child) if key in shapes and child.value is not None else child
        for key, child in entries(node).items()
    }
    return replace(node, value=shaped)
