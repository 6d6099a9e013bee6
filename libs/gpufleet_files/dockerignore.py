"""Leaves out what Docker would: the last pattern that matches a path, or a folder above it, decides."""

import os
import posixpath
import re
from dataclasses import dataclass
from typing import NamedTuple

from gpufleet_files import globs
from gpufleet_files.scanning import Rules
from gpufleet_files.sizes import shown
from gpufleet_rpc.errors import InvalidArgumentError

_WILDCARD = re.compile(r"[*?[\]\\]")


class _Pattern(NamedTuple):
    regex: re.Pattern[str]
    keeps: bool
    # Every path that it matches starts with this.
    start: str
    # Of those paths, in names. None is any.
    depth: int | None


@dataclass(frozen=True)
class DockerIgnore(Rules):
    """The patterns of a build context."""

    patterns: list[_Pattern]
    # The patterns that have matched this folder or one above it.
    inherited: frozenset[int] = frozenset()

    @classmethod
    def of(cls, context: str, dockerfile: str = "") -> "DockerIgnore":
        """A Dockerfile's own file, `DOCKERFILE.dockerignore`, takes the place of the context's."""
        for name in dict.fromkeys([f"{dockerfile}.dockerignore", ".dockerignore"]):
            path = os.fsencode(os.path.join(context, name))
            if (data := globs.read(path)) is not None:
                lines = (os.fsdecode(line) for line in data.split(b"\n") if not line.startswith(b"#"))
                return cls([_pattern(line.strip(), path) for line in lines if line.strip()])
        return cls([])

    def keeps(self, path: bytes, is_folder: bool) -> bool:
        return self._match(os.fsdecode(path))[0]

    def within(self, path: bytes, is_kept: bool) -> "DockerIgnore | None":
        _, matching = self._match(folder := os.fsdecode(path))
        later = self.patterns[max(matching, default=-1) + 1 :]
        if is_kept or any(pattern.keeps and _reaches(pattern, folder) for pattern in later):
            return DockerIgnore(self.patterns, matching)
        return None

    def _match(self, path: str) -> tuple[bool, frozenset[int]]:
        """BuildKit does not try a pattern that would change nothing, so that one is not inherited either."""
        is_kept, matching = True, set()
        for index, pattern in enumerate(self.patterns):
            if index in self.inherited or (pattern.keeps != is_kept and pattern.regex.fullmatch(path)):
                is_kept = pattern.keeps
                matching.add(index)
        return is_kept, frozenset(matching)


def _reaches(pattern: _Pattern, folder: str) -> bool:
    """Whether it may match something in the folder."""
    is_deeper = pattern.depth is None or pattern.depth > folder.count("/") + 1
    return is_deeper and (pattern.start.startswith(f"{folder}/") or f"{folder}/".startswith(pattern.start))


def _pattern(line: str, file: bytes) -> _Pattern:
    try:
        if not (written := line.removeprefix("!").strip()):
            raise ValueError
        glob = posixpath.normpath(written).lstrip("/")
        regex = re.compile(_regex(glob), re.DOTALL)
    except ValueError:
        raise InvalidArgumentError(f"In {shown(file)}, {shown(os.fsencode(line))} is no pattern.") from None
    depth = None if "**" in glob or "[" in glob else glob.count("/") + 1
    return _Pattern(regex, line.startswith("!"), _WILDCARD.split(glob)[0], depth)


def _regex(glob: str) -> str:
    # Docker takes this for a plain ending, so that `**.log` matches `a.log`.
    if glob.startswith("**") and not glob.startswith("**/") and not _WILDCARD.search(glob[2:]):
        return ".*" + re.escape(glob[2:])
    parts = list(globs.tokens(glob, r"\*\*/?", "^"))
    return "".join(
        (".*" if index == len(parts) else "(?:.*/)?") if token.startswith("**") else globs.regex(token, "^")
        for index, token in enumerate(parts, 1)
    )
