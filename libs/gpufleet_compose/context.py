"""Holds the state that every step of loading one project shares."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpufleet_compose.values import Fields, asks_for_nothing, key_place, shown, text
from gpufleet_documents import Node, Place
from gpufleet_documents.decoding import read_text

MAX_FILE_BYTES = 256 * 1024
MAX_EXPANDED_BYTES = 4 * 2**20


class HomePath(str):
    """Text that starts with the value of `$HOME`, however many variables it came through."""


class WorkingPath(str):
    """Text that starts with the value of `$PWD`, however many variables it came through."""


@dataclass(frozen=True, eq=False)
class Scope:
    """Where a file's relative paths start, and which variables it sees."""

    folder: Path
    variables: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class ScopedPlace(Place):
    """A position that keeps its file's scope through merging."""

    scope: Scope


@dataclass
class Context:
    """The variables, files, warnings and expansion limit of the project that is being loaded."""

    variables: Mapping[str, str]
    # The files that the user named. Their paths all start at the first one's folder.
    files: list[Path] = field(default_factory=list)
    warnings: dict[str, None] = field(default_factory=dict)
    # `${NAME:?}` is empty, and no error, if NAME has no value.
    is_lenient: bool = False
    _spent: int = 0

    @property
    def folder(self) -> Path:
        return Path(os.path.normpath(self.files[0].absolute().parent))

    @property
    def home(self) -> str:
        return self.variables.get("HOME") or str(Path.home())

    def warn(self, place: Place, message: str) -> None:
        self.warnings[f"{place}: {message}"] = None

    def warn_of_unread(self, given: Fields, reasons: Mapping[str, str]) -> None:
        """For keys that Docker Compose takes and does nothing with."""
        for key, reason in reasons.items():
            if key in given and not asks_for_nothing(given[key]) and given[key].value != "default":
                self.warn(key_place(given[key]), f"`{key}` does nothing. {reason}")

    def spend(self, place: Place, size: int) -> None:
        """Aliases, variables, `extends` and `include` multiply each other, so they share one limit."""
        self._spent += size
        if self._spent > MAX_EXPANDED_BYTES:
            raise place.error(f"The project expands to more than {MAX_EXPANDED_BYTES:,} bytes.")

    def scope(self, node: Node) -> Scope:
        return node.place.scope if isinstance(node.place, ScopedPlace) else Scope(self.folder, self.variables)

    def path(self, node: Node) -> Path:
        given = text(node)
        if starts_at_home(given):
            given = self.home + given[1:]
        return Path(os.path.normpath(self.scope(node).folder / given))

    def lacks(self, node: Node) -> bool:
        return not os.access(self.path(node), os.F_OK)

    def existing_file(self, node: Node) -> Path:
        path = self.path(node)
        if str(path) != os.devnull and not (os.access(path, os.R_OK) and path.is_file()):
            raise node.place.error(f"There is no readable file {shown(node)}. Create it, or fix the path.")
        return path

    def read(self, path: Path) -> str:
        content = read_text(path, MAX_FILE_BYTES)
        self.spend(Place(path, 1, 1), len(content))
        return content


def starts_at_home(path: str) -> bool:
    return path == "~" or path.startswith("~/")
