"""Tells the paths of the caller's machine from those of the host that runs a service."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from gpufleet.common.v1.project_pb2 import LocalBind
from gpufleet_compose.context import Context, HomePath, WorkingPath, starts_at_home
from gpufleet_compose.values import shown, spelt
from gpufleet_documents import Node

_WORKING_FOLDER = re.compile(r"\$PWD\b|\$\{PWD\b")


@dataclass
class HostPaths:
    """Resolves the sources of one service's binds, and collects those that are of the caller's machine."""

    context: Context
    is_portable: bool
    # The names of the whole project's local paths, so that two spellings of one share a copy.
    names: dict[str, str]
    local: dict[str, LocalBind] = field(default_factory=dict)
    relative: dict[str, None] = field(default_factory=dict)

    def bind(self, node: Node) -> str:
        if not self.is_portable:
            return self.in_place(node)
        path = _path(node)
        is_home = starts_at_home(path) or isinstance(node.value, HomePath)
        if path.startswith("/") and not is_home and not isinstance(node.value, WorkingPath):
            self._warn_if_it_looks_local(node)
            return path
        source = str(self.context.path(node))
        name = _name_from(self.context.home, "~", source) if is_home else self._in_project(source)
        self.local[source] = LocalBind(source=source, name=self.names.setdefault(source, name))
        return source

    def in_place(self, node: Node) -> str:
        """A path that is never sent. If it is the caller's, the service runs only on their machine."""
        path = _path(node)
        if not path.startswith("/") or _WORKING_FOLDER.match(node.written):
            self.relative[node.written if "$" in node.written else path] = None
        return path if path.startswith("/") else str(self.context.path(node))

    def _in_project(self, source: str) -> str:
        return _name_from(str(self.context.folder), ".", source)

    def _warn_if_it_looks_local(self, node: Node) -> None:
        """A variable or `docker compose config` may have made it absolute. Whoever types one means it."""
        path = Path(spelt(node))
        if node.written.startswith(f"{spelt(node)}:"):
            return
        for folder, start in ((self.context.folder, "./"), (Path(self.context.home), "~/")):
            if folder != folder.parent and path.is_relative_to(folder):
                self.context.warn(
                    node.place,
                    f"{shown(node)} is absolute, so it is the host's own path and nothing is sent. "
                    f"To send yours, start it with `{start}`.",
                )
                return


def _name_from(folder: str, start: str, source: str) -> str:
    """What `source` is called from `folder`, which is written as `start`."""
    rest = os.path.relpath(source, folder)
    if rest == ".":
        return start
    return rest if start == "." and rest.split("/")[0] == ".." else f"{start}/{rest}"


def _path(node: Node) -> str:
    if not (path := spelt(node)):
        raise node.expected("a path")
    return path
