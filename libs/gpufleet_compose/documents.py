"""Combines Compose files into one document, applying interpolation, `include`, `extends` and merging."""

import re
from dataclasses import replace
from pathlib import Path

from gpufleet_compose.context import MAX_FILE_BYTES, Context, Scope
from gpufleet_compose.dialect import COMPOSE_YAML
from gpufleet_compose.discovery import dot_env, with_env_files
from gpufleet_compose.interpolation import VALUE_BYTES, interpolated
from gpufleet_compose.merging import merged, settled
from gpufleet_compose.spellings import as_list, unified
from gpufleet_compose.values import Fields, declared, entries, fields, items, required, shown, spelt
from gpufleet_documents import Node, Place, load_nodes

MAX_FILES = 32
MAX_EXTENDS_DEPTH = 20
MAX_INCLUDES = 200
MAX_INCLUDE_DEPTH = 20
TOP_LEVEL_KEYS = (
    "name",
    "include",
    "services",
    "networks",
    "volumes",
    "secrets",
    "configs",
    "models",
    "version",
)
_IMPORTED = ("services", "networks", "volumes", "secrets", "configs", "models")
_REMOTE = re.compile(r"[a-z]+://|git@")


def parse(path: Path, *, may_be_empty: bool = False) -> list[Node]:
    documents = load_nodes(path, COMPOSE_YAML, max_bytes=MAX_FILE_BYTES)
    if not documents and not may_be_empty:
        raise Place(path, 1, 1).error("The file is empty. Start it with `services:`.")
    for document in documents:
        # The usual message would quote it, and an env file given by mistake holds secrets.
        if not isinstance(document.value, dict):
            raise document.place.error("This is not a Compose file. One starts with `services:`.")
    return documents


def combined(documents: list[Node], context: Context) -> Node:
    scope = Scope(context.folder, context.variables)
    return _Combiner(context).project(documents, scope, (context.files[0].resolve(),))


class _Combiner:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._extender = _Extender(context)
        self._includes = 0

    def project(self, documents: list[Node], scope: Scope, including: tuple[Path, ...]) -> Node:
        """`including` has this project's first file, after those of the projects that include it."""
        whole = Node({}, documents[0].place)
        for document in documents:
            layer = self._with_includes(unified(interpolated(document, scope, self._context)), including)
            whole = settled(merged(whole, self._extender.document(layer)))
            if len(documents) > 1:
                self._context.spend(document.place, _size(whole) // MAX_FILES)
        return _with_build_contexts(whole, scope)

    def _with_includes(self, document: Node, including: tuple[Path, ...]) -> Node:
        """What a file defines again is merged over what it includes, and an earlier include over a later."""
        sections = dict(entries(document))
        for item in items(sections.pop("include", None)):
            included = fields(self._included(item, including), TOP_LEVEL_KEYS)
            for key in (key for key in _IMPORTED if key in included):
                own = entries(sections.get(key))
                members = dict(entries(included[key]))
                for name, node in own.items():
                    is_new = name not in members or members[name].plain() == node.plain()
                    members[name] = node if is_new else merged(members[name], node, (key, name))
                sections[key] = replace(sections.get(key, included[key]), value=members)
        return replace(document, value=sections)

    def _included(self, item: Node, including: tuple[Path, ...]) -> Node:
        context = self._context
        is_long = isinstance(item.value, dict)
        given = fields(item, ("path", "project_directory", "env_file")) if is_long else {"path": item}
        paths = [self._local_file(node) for node in items(as_list(required(given, "path", item)))]
        self._includes += len(paths)
        if not paths:
            raise given["path"].expected("a file, or a list of files")
        if any(path.resolve() in including for path in paths):
            raise item.place.error("This file includes itself, directly or not. Break the circle.")
        if len(including) > MAX_INCLUDE_DEPTH:
            raise item.place.error(f"`include` is nested more than {MAX_INCLUDE_DEPTH} deep.")
        if self._includes > MAX_INCLUDES:
            raise item.place.error(f"`include` reads more than {MAX_INCLUDES} files.")
        folder = context.path(given["project_directory"]) if "project_directory" in given else paths[0].parent
        named = items(as_list(given["env_file"])) if "env_file" in given else []
        env_files = [context.existing_file(node) for node in named]
        variables = with_env_files(
            context.scope(item).variables, env_files if named else dot_env(folder), context
        )
        documents = [document for path in paths for document in parse(path, may_be_empty=True)]
        if not documents:
            return Node({}, item.place)
        return self.project(documents, Scope(folder, variables), (*including, paths[0].resolve()))

    def _local_file(self, node: Node) -> Path:
        if _REMOTE.match(spelt(node)):
            raise node.place.error(f"{shown(node)} is not on this machine. Download it, and name the copy.")
        return self._context.existing_file(node)


def _with_build_contexts(project: Node, scope: Scope) -> Node:
    """A build with no `context` has its own project's folder, whichever project includes that."""
    if not (section := entries(project).get("services")):
        return project
    services = dict(entries(section))
    for name, service in services.items():
        build = entries(service).get("build")
        if build and isinstance(build.value, dict) and not getattr(build.value.get("context"), "value", None):
            build = replace(build, value=build.value | {"context": Node(str(scope.folder), build.place, ".")})
            services[name] = replace(service, value=entries(service) | {"build": build})
    return replace(project, value=entries(project) | {"services": replace(section, value=services)})


class _Extender:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._files: dict[tuple[Path, int], Fields] = {}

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
        path, variables = self._context.existing_file(file), self._context.scope(file).variables
        # An included project has variables of its own.
        key = path, id(variables)
        if key not in self._files:
            if len({read for read, _ in self._files} | {path}) > MAX_FILES:
                raise file.place.error(f"`extends` reads more than {MAX_FILES} files.")
            document = unified(interpolated(parse(path)[0], Scope(path.parent, variables), self._context))
            self._files[key] = entries(entries(document).get("services"))
        return self._files[key]


def _size(node: Node) -> int:
    if isinstance(node.value, dict):
        return VALUE_BYTES + sum(len(key) + _size(child) for key, child in node.value.items())
    if isinstance(node.value, list):
        return VALUE_BYTES + sum(map(_size, node.value))
    return VALUE_BYTES + len(str(node.value))
