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
    # The last pattern that matches this folder or one above it.
    inherited: int = -1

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
        last = self._last_match(os.fsdecode(path))
        return last < 0 or self.patterns[last].keeps

    def within(self, path: bytes, is_kept: bool) -> "DockerIgnore | None":
        folder = os.fsdecode(path)
        last = self._last_match(folder)
        if is_kept or any(later.keeps and _reaches(later, folder) for later in self.patterns[last + 1 :]):
            return DockerIgnore(self.patterns, last)
        return None

    def _last_match(self, path: str) -> int:
        later = range(len(self.patterns) - 1, self.inherited, -1)
        return next((index for index in later if self.patterns[index].regex.fullmatch(path)), self.inherited)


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
