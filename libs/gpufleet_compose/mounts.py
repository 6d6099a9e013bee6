"""Translates a service's volumes and binds to the Engine's mounts."""

import posixpath
import re
from dataclasses import dataclass, field

from gpufleet_compose import units
from gpufleet_compose.context import Context
from gpufleet_compose.host_paths import HostPaths
from gpufleet_compose.resources import Resources, labels
from gpufleet_compose.spellings import assignments
from gpufleet_compose.values import (
    Fields,
    Json,
    Table,
    choice,
    declared,
    entries,
    fields,
    flag,
    integer,
    items,
    one_of,
    part,
    required,
    shown,
    spelt,
    translate,
)
from gpufleet_documents import Node

_PROPAGATIONS = ("private", "rprivate", "shared", "rshared", "slave", "rslave")
# Docker Desktop's hints, which an engine on Linux takes and does nothing with.
_CONSISTENCIES = ("cached", "delegated", "consistent")
_RECURSIONS: dict[str, Json] = {
    "enabled": {},
    "disabled": {"NonRecursive": True},
    "writable": {"ReadOnlyNonRecursive": True},
    "readonly": {"ReadOnlyForceRecursive": True},
}
_OPTIONS: dict[str, Table] = {
    "bind": {
        "propagation": ("Propagation", one_of(*_PROPAGATIONS)),
        "create_host_path": ("CreateMountpoint", flag),
        "recursive": ("Recursive", choice(_RECURSIONS)),
        "selinux": ("SELinux", one_of("z", "Z")),
    },
    "volume": {
        "nocopy": ("NoCopy", flag),
        "subpath": ("Subpath", spelt),
        "labels": ("Labels", lambda node: labels(assignments(node))),
    },
    "tmpfs": {"size": ("SizeBytes", units.size), "mode": ("Mode", integer(0, 0o7777))},
}
_REFUSED = {"image": "Copy its files in a `build`, with `COPY --from`."}
# From an option of the short form to its group and key in the long one.
_SHORT_OPTIONS = {
    **dict.fromkeys(_PROPAGATIONS, ("bind", "propagation")),
    **dict.fromkeys(("z", "Z"), ("bind", "selinux")),
    "nocopy": ("volume", "nocopy"),
}


@dataclass
class Mounts:
    """Collects one service's binds and mounts in the Engine's format."""

    context: Context
    volumes: Resources
    paths: HostPaths
    binds: list[str] = field(default_factory=list)
    mounts: list[Json] = field(default_factory=list)

    def add(self, service: Fields, files: list[Fields]) -> None:
        """`files` are the mounts of its secrets and configs."""
        volumes = [_long_form(item, self.context) for item in items(service.get("volumes"))]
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
        recursion = options.pop("Recursive", {})
        creates = options.pop("CreateMountpoint", True) and not recursion
        # Only the Engine's older form creates a missing folder and labels it for SELinux.
        if source and (creates if kind == "bind" else not any(options.values())):
            modes = ["ro" if is_read_only else "rw", options.get("SELinux"), options.get("Propagation")]
            self.binds.append(f"{source}:{target}:{','.join(filter(None, modes))}")
            return
        if options.pop("SELinux", None):
            self.context.warn(
                given[kind].place, "Beside `recursive` or `create_host_path: false`, `selinux` does nothing."
            )
        mount = {"Type": kind, "Source": source, "Target": target, "ReadOnly": is_read_only}
        self.mounts.append(mount | {f"{kind.title()}Options": options | recursion})

    def _source(self, kind: str, given: Fields) -> str:
        if kind == "bind":
            return self.paths.bind(required(given, "source", given["type"]))
        if "source" not in given or not spelt(given["source"]):
            return ""
        if kind == "tmpfs":
            raise given["source"].place.error("A tmpfs mount has no `source`. Remove it.")
        key = declared(given["source"], "volume", self.volumes.declared)
        if folder := self.volumes.local_folders.get(key):
            self.paths.in_place(folder)
        return self.volumes.use(key)


def _target(node: Node) -> str:
    if not spelt(node).startswith("/"):
        raise node.expected("written with an absolute path in the container, as in ./models:/models")
    return posixpath.normpath("/" + spelt(node).lstrip("/"))


def _long_form(node: Node, context: Context) -> Fields:
    if isinstance(node.value, dict):
        given = fields(node, ("type", "source", "target", "read_only", "consistency", *_OPTIONS), _REFUSED)
        return given | {key: required(given, key, node) for key in ("type", "target")}
    if re.match(r"[A-Za-z]:(\\|/.*:/)", spelt(node)):
        raise node.expected("written with a Linux path", "Under WSL2, Windows drive C: is /mnt/c.")
    pieces = spelt(node).split(":")
    if len(pieces) > 3 or not all(pieces):
        raise node.expected("SOURCE:TARGET or SOURCE:TARGET:OPTIONS, with no part empty")
    if len(pieces) == 1:
        return {"type": part(node, "volume"), "target": node}
    source, target, *options = pieces
    if isinstance(node.value, str):
        # It may be marked as starting with `$HOME` or `$PWD`.
        source = type(node.value)(source)
    named = {"type": "bind" if source[0] in "./~" else "volume", "source": source, "target": target}
    return {key: part(node, value) for key, value in named.items()} | _short_options(
        node, "".join(options), context
    )


def _short_options(node: Node, options: str, context: Context) -> Fields:
    found: Fields = {}
    for option in filter(None, options.split(",")):
        if option in ("ro", "rw"):
            found["read_only"] = part(node, str(option == "ro"))
        elif option in _SHORT_OPTIONS:
            group, key = _SHORT_OPTIONS[option]
            value = part(node, "true" if key == option else option)
            found[group] = part(node, entries(found.get(group)) | {key: value})
        elif option not in _CONSISTENCIES:
            known = ", ".join(("ro", "rw", *_SHORT_OPTIONS))
            context.warn(node.place, f"An option of {shown(node)} does nothing. The options are {known}.")
    return found
