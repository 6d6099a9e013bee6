"""Reads the secrets and configs that a service or a build refers to."""

import posixpath
import re
from dataclasses import dataclass

from gpufleet.common.v1.project_pb2 import InlineFile
from gpufleet_compose.context import Context
from gpufleet_compose.interpolation import checked
from gpufleet_compose.values import (
    Fields,
    declared,
    entries,
    fields,
    flag,
    integer,
    items,
    key_place,
    part,
    required,
    shown,
    spelt,
)
from gpufleet_documents import Node

# BuildKit's own limit.
MAX_BUILD_SECRET_BYTES = 500 * 1024
_FOLDERS = {"config": "/", "secret": "/run/secrets"}
_SOURCES = {"config": ("file", "environment", "content"), "secret": ("file", "environment")}
_SWARM = "It is for Docker Swarm. Use `file` or `environment`."
_REFUSED = dict.fromkeys(("driver", "driver_opts", "template_driver"), _SWARM)
_OWNERSHIP = ("uid", "gid", "mode")
_ID = integer(0, 2**31 - 1)


@dataclass(frozen=True)
class _Reference:
    """One item of `secrets` or `configs`, with the key and the value that define its content."""

    given: Fields
    origin: str
    definition: Node

    @property
    def target(self) -> Node:
        return self.given.get("target", self.given["source"])


def service_files(
    service: Fields, top_level: Fields, context: Context
) -> tuple[list[Fields], list[InlineFile]]:
    """The mounts, in the long form, of those that are files, and the content of the others."""
    references = {
        posixpath.normpath(posixpath.join(folder, spelt(reference.target))): reference
        for kind, folder in _FOLDERS.items()
        for item in items(service.get(f"{kind}s"))
        for reference in [_reference(kind, item, top_level)]
    }
    mounts, inline = [], []
    for target, reference in sorted(references.items()):
        if reference.origin == "file":
            mounts.append(_mount(target, reference, context))
        elif content := _content(reference, context):
            if "read_only" in service and flag(service["read_only"]):
                raise reference.target.place.error(
                    "This cannot be written into a `read_only` service. Put it in a file, named by `file`."
                )
            inline.append(_inline_file(target, content, reference.given))
    return mounts, inline


def build_secrets(node: Node | None, top_level: Fields, context: Context) -> dict[str, bytes]:
    """One that is missing is left out, as the image may never have to be built."""
    found = {}
    for reference in (_reference("secret", item, top_level) for item in items(node)):
        definition = reference.definition
        if reference.origin == "file" and not context.lacks(definition):
            found[spelt(reference.target)] = _small_file(definition, context)
        elif reference.origin != "file" and spelt(definition) in context.scope(definition).variables:
            found[spelt(reference.target)] = _content(reference, context)
        else:
            context.warn(definition.place, f"There is no {shown(definition)}, so a build lacks this secret.")
    return found


def _reference(kind: str, node: Node, top_level: Fields) -> _Reference:
    is_long = isinstance(node.value, dict)
    given = fields(node, ("source", "target", *_OWNERSHIP)) if is_long else {"source": node}
    definitions = entries(top_level.get(f"{kind}s"))
    definition = definitions[declared(required(given, "source", node), kind, definitions)]
    defined = fields(definition, (*_SOURCES[kind], "name", "labels", "external"), _REFUSED)
    if (external := defined.get("external")) and (isinstance(external.value, dict) or flag(external)):
        raise key_place(external).error(f"`external` is not supported. {_SWARM}")
    origins = [key for key in _SOURCES[kind] if key in defined]
    if len(origins) != 1:
        raise key_place(definition).error(f"A {kind} needs exactly one of {', '.join(_SOURCES[kind])}.")
    return _Reference(given, origins[0], defined[origins[0]])


def _mount(target: str, reference: _Reference, context: Context) -> Fields:
    file, node = reference.definition, reference.target
    if not spelt(file).startswith("/") and context.lacks(file):
        context.warn(file.place, "This file does not exist. Create it before you deploy.")
    context.warn_of_unread(reference.given, dict.fromkeys(_OWNERSHIP, "A file is bound as it is."))
    return {
        "type": part(node, "bind"),
        "source": file,
        "target": part(node, target),
        "read_only": part(node, "true"),
        "bind": part(node, {"create_host_path": part(node, "false")}),
    }


def _content(reference: _Reference, context: Context) -> bytes:
    node = reference.definition
    if reference.origin == "content":
        if isinstance(node.value, dict | list):
            raise node.expected("text")
        return spelt(node).encode()
    if (value := context.scope(node).variables.get(spelt(node))) is None:
        raise node.place.error(
            f"The variable {shown(node)} is not set. Set it in the environment or in .env."
        )
    return checked(value, node.place).encode()


def _inline_file(target: str, content: bytes, given: Fields) -> InlineFile:
    if target == "/":
        raise given["target"].expected("the path of a file")
    uid, gid = (_ID(given[key]) if key in given else 0 for key in ("uid", "gid"))
    mode = _mode(given["mode"]) if "mode" in given else 0o444
    return InlineFile(target=target, content=content, uid=uid, gid=gid, mode=mode)


def _mode(node: Node) -> int:
    if type(node.value) is int and 0 <= node.value <= 0o777:
        return node.value
    if not isinstance(node.value, str) or not re.fullmatch(r"(0o?)?[0-7]{1,3}", node.value):
        raise node.expected("permission bits such as 0440")
    return int(node.value, 8)


def _small_file(node: Node, context: Context) -> bytes:
    with context.existing_file(node).open("rb") as file:
        content = file.read(MAX_BUILD_SECRET_BYTES + 1)
    if len(content) > MAX_BUILD_SECRET_BYTES:
        raise node.place.error(f"A build's secret may have at most {MAX_BUILD_SECRET_BYTES:,} bytes.")
    return content
