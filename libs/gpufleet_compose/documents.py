"""Combines Compose files into one document, applying interpolation, `extends` and merging."""

from dataclasses import replace
from pathlib import Path

from gpufleet_compose.context import MAX_FILE_BYTES, Context
from gpufleet_compose.dialect import COMPOSE_YAML
from gpufleet_compose.interpolation import VALUE_BYTES, interpolated
from gpufleet_compose.merging import merged, settled
from gpufleet_compose.spellings import unified
from gpufleet_compose.values import Fields, declared, entries, fields, required
from gpufleet_documents import Node, Place, load_nodes

MAX_FILES = 32
MAX_EXTENDS_DEPTH = 20


def parse(path: Path) -> list[Node]:
    documents = load_nodes(path, COMPOSE_YAML, max_bytes=MAX_FILE_BYTES)
    if not documents:
        raise Place(path, 1, 1).error("The file is empty. Start it with `services:`.")
    for document in documents:
        # The usual message would quote it, and an env file given by mistake holds secrets.
        if not isinstance(document.value, dict):
            raise document.place.error("This is not a Compose file. One starts with `services:`.")
    return documents


def combined(documents: list[Node], context: Context) -> Node:
    extender = _Extender(context)
    whole = Node({}, documents[0].place)
    for document in documents:
        layer = extender.document(unified(interpolated(document, context)))
        whole = settled(merged(whole, layer))
        if len(documents) > 1:
            context.spend(document.place, _size(whole) // MAX_FILES)
    return whole


class _Extender:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._files: dict[Path, Fields] = {}

    def document(self, document: Node) -> Node:
        if not (section := entries(document).get("services")):
            return document
        services = {
            name: self._service(child, entries(section), ()) for name, child in entries(section).items()
        }
        return replace(document, value=entries(document) | {"services": replace(section, value=services)})

    def _service(self, service: Node, siblings: Fields, heirs: tuple[Node, ...]) -> Node:
        own = dict(entries(service))
        extends = own.pop("extends", None)
        if extends is None or extends.value is None:
            return replace(service, value=own)
        if any(service is heir for heir in heirs):
            raise extends.place.error("This service extends itself, directly or not. Break the circle.")
        if len(heirs) >= MAX_EXTENDS_DEPTH:
            raise extends.place.error(f"`extends` is nested more than {MAX_EXTENDS_DEPTH} deep.")
        is_long = isinstance(extends.value, dict)
        given = fields(extends, ("service", "file")) if is_long else {"service": extends}
        if "file" in given:
            siblings = self._services_of(given["file"])
        name = declared(required(given, "service", extends), "service", siblings)
        base = settled(self._service(siblings[name], siblings, (*heirs, service)))
        self._context.spend(extends.place, _size(base))
        return merged(base, replace(service, value=own), ("services", name))

    def _services_of(self, file: Node) -> Fields:
        path = self._context.existing_file(file)
        if path not in self._files:
            if len(self._files) >= MAX_FILES:
                raise file.place.error(f"`extends` reads more than {MAX_FILES} files.")
            document = unified(interpolated(parse(path)[0], self._context))
            self._files[path] = entries(entries(document).get("services"))
        return self._files[path]


def _size(node: Node) -> int:
    if isinstance(node.value, dict):
        return VALUE_BYTES + sum(len(key) + _size(child) for key, child in node.value.items())
    if isinstance(node.value, list):
        return VALUE_BYTES + sum(map(_size, node.value))
    return VALUE_BYTES + len(str(node.value))
