"""Translates a service's volumes, binds, secrets and configs to the Engine's mounts."""

import posixpath
import re
from dataclasses import dataclass, field

from gpufleet_compose import units
from gpufleet_compose.context import Context
from gpufleet_compose.resources import Resources, labels
from gpufleet_compose.spellings import assignments
from gpufleet_compose.values import (
    Fields,
    Json,
    Table,
    declared,
    entries,
    fields,
    flag,
    integer,
    items,
    one_of,
    part,
    required,
    spelt,
    translate,
)
from gpufleet_documents import Node

_PROPAGATIONS = ("private", "rprivate", "shared", "rshared", "slave", "rslave")
# Docker Desktop's hints, which an engine on Linux takes and does nothing with.
_CONSISTENCIES = ("cached", "delegated", "consistent")
_OPTIONS: dict[str, Table] = {
    "bind": {
        "propagation": ("Propagation", one_of(*_PROPAGATIONS)),
        "create_host_path": ("CreateMountpoint", flag),
        "selinux": ("SELinux", one_of("z", "Z")),
    },
    "volume": {
        "nocopy": ("NoCopy", flag),
        "subpath": ("Subpath", spelt),
        "labels": ("Labels", lambda node: labels(assignments(node))),
    },
    "tmpfs": {"size": ("SizeBytes", units.size), "mode": ("Mode", integer(0, 0o7777))},
}
# From an option of the short form to its group and key in the long one.
_SHORT_OPTIONS = {
    **dict.fromkeys(_PROPAGATIONS, ("bind", "propagation")),
    **dict.fromkeys(("z", "Z"), ("bind", "selinux")),
    "nocopy": ("volume", "nocopy"),
}
_FILE_FOLDERS = {"secret": "/run/secrets", "config": "/"}
_NOT_A_FILE = dict.fromkeys(
    ("environment", "content", "external", "driver", "driver_opts", "template_driver"),
    "Put it in a file, and name that with `file`.",
)
_NO_OWNER = dict.fromkeys(("uid", "gid", "mode"), "The file is bound as it is, so set this on the file.")
_WORKING_FOLDER = re.compile(r"\$PWD\b|\$\{PWD\b")


@dataclass
class Mounts:
    """Collects one service's binds and mounts in the Engine's format."""

    context: Context
    volumes: Resources
    top_level: Fields
    binds: list[str] = field(default_factory=list)
    mounts: list[Json] = field(default_factory=list)
    relative: list[str] = field(default_factory=list)

    def add(self, service: Fields) -> None:
        files = [
            self._file(kind, item) for kind in ("config", "secret") for item in items(service.get(f"{kind}s"))
        ]
        volumes = [_long_form(item) for item in items(service.get("volumes"))]
        by_target = {_target(given["target"]): given for given in files + volumes}
        for target, given in sorted(by_target.items()):
            self._add(target, given)

    def _add(self, target: str, given: Fields) -> None:
        kind = one_of(*_OPTIONS)(given["type"])
        for other in given.keys() & _OPTIONS.keys() - {kind}:
            self.context.warn(
                given[other].place, f"A {kind} mount takes no {other} options, so they do nothing."
            )
        options = translate(fields(given.get(kind), _OPTIONS[kind]), _OPTIONS[kind])
        source = self._source(kind, given)
        is_read_only = "read_only" in given and flag(given["read_only"])
        creates = options.pop("CreateMountpoint", True)
        # Only the Engine's older form creates a missing folder and labels it for SELinux.
        if source and (creates if kind == "bind" else not any(options.values())):
            modes = ["ro" if is_read_only else "rw", options.get("SELinux"), options.get("Propagation")]
            self.binds.append(f"{source}:{target}:{','.join(filter(None, modes))}")
            return
        if "SELinux" in options:
            raise given[kind].place.error("`selinux` cannot go with `create_host_path: false`. Remove one.")
        mount = {"Type": kind, "Source": source, "Target": target, "ReadOnly": is_read_only}
        self.mounts.append(mount | {f"{kind.title()}Options": options})

    def _source(self, kind: str, given: Fields) -> str:
        if kind == "bind":
            return self._host_path(required(given, "source", given["type"]))
        if "source" not in given or not spelt(given["source"]):
            return ""
        if kind == "tmpfs":
            raise given["source"].place.error("A tmpfs mount has no `source`. Remove it.")
        key = declared(given["source"], "volume", self.volumes.declared)
        if folder := self.volumes.local_folders.get(key):
            self._host_path(folder)
        return self.volumes.use(key)

    def _host_path(self, node: Node) -> str:
        path = spelt(node)
        if not path:
            raise node.expected("a path")
        if not path.startswith("/") or _WORKING_FOLDER.match(node.written):
            self.relative.append(node.written if "$" in node.written else path)
        return path if path.startswith("/") else str(self.context.path(node))

    def _file(self, kind: str, node: Node) -> Fields:
        given = (
            fields(node, ("source", "target"), _NO_OWNER)
            if isinstance(node.value, dict)
            else {"source": node}
        )
        source = required(given, "source", node)
        definitions = entries(self.top_level.get(f"{kind}s"))
        definition = definitions[declared(source, kind, definitions)]
        file = required(fields(definition, ("file", "name"), _NOT_A_FILE), "file", definition)
        if not spelt(file).startswith("/") and self.context.lacks(file):
            self.context.warn(file.place, f"The {kind}'s file does not exist. Create it before you deploy.")
        target = given.get("target", source)
        return {
            "type": part(node, "bind"),
            "source": file,
            "target": part(target, posixpath.join(_FILE_FOLDERS[kind], spelt(target))),
            "read_only": part(node, "true"),
            "bind": part(node, {"create_host_path": part(node, "false")}),
        }


def _target(node: Node) -> str:
    if not spelt(node).startswith("/"):
        raise node.expected("written with an absolute path in the container, as in ./models:/models")
    return posixpath.normpath("/" + spelt(node).lstrip("/"))


def _long_form(node: Node) -> Fields:
    if isinstance(node.value, dict):
        given = fields(node, ("type", "source", "target", "read_only", "consistency", *_OPTIONS))
        return given | {key: required(given, key, node) for key in ("type", "target")}
    if re.match(r"[A-Za-z]:(\\|/.*:/)", spelt(node)):
        raise node.expected("written with a Linux path", "Under WSL2, Windows drive C: is /mnt/c.")
    pieces = spelt(node).split(":")
    if len(pieces) > 3 or not all(pieces):
        raise node.expected("SOURCE:TARGET or SOURCE:TARGET:OPTIONS, with no part empty")
    if len(pieces) == 1:
        return {"type": part(node, "volume"), "target": node}
    source, target, *options = pieces
    named = {"type": "bind" if source[0] in "./~" else "volume", "source": source, "target": target}
    return {key: part(node, value) for key, value in named.items()} | _short_options(node, "".join(options))


def _short_options(node: Node, options: str) -> Fields:
    found: Fields = {}
    for option in filter(None, options.split(",")):
        if option in ("ro", "rw"):
            found["read_only"] = part(node, str(option == "ro"))
        elif option in _SHORT_OPTIONS:
            group, key = _SHORT_OPTIONS[option]
            value = part(node, "true" if key == option else option)
            found[group] = part(node, entries(found.get(group)) | {key: value})
        elif option not in _CONSISTENCIES:
            raise node.expected(f"written with options among ro, rw, {', '.join(_SHORT_OPTIONS)}")
    return found
