"""Leaves out what Git would: the last pattern that matches decides, and a deeper file comes later."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpufleet_files import globs
from gpufleet_files.scanning import Rules

_NEGATIONS = "^!"
_TRAILING_SPACES = re.compile(r"(\\.)| +$")


class _Pattern(NamedTuple):
    # Of absolute paths, or else of names. Git compares bytes, so each byte is one character.
    regex: re.Pattern[str]
    is_for_paths: bool
    is_for_folders: bool
    keeps: bool


@dataclass(frozen=True)
class GitIgnore(Rules):
    """The patterns that hold in one folder."""

    top: bytes
    patterns: tuple[_Pattern, ...]

    @classmethod
    def of(cls, folder: str | os.PathLike[str]) -> "GitIgnore":
        """Those of its repository hold too, unless they leave out the very folder that was asked for."""
        top = os.path.realpath(os.fsencode(folder))
        above = [top]
        while not os.path.lexists(os.path.join(above[0], b".git")) and above[0] != b"/":
            above.insert(0, os.path.dirname(above[0]))
        own = cls(top, tuple(_patterns(top)))
        if not os.path.lexists(git := os.path.join(above[0], b".git")):
            return own
        rules = cls(b"", tuple(_patterns(above[0], os.path.join(_git_folder(git), b"info/exclude"))))
        for level in above:
            if level != above[0] and not rules.keeps(level[1:], True):
                return own
            rules = cls(b"", (*rules.patterns, *_patterns(level)))
        return cls(top, rules.patterns)

    def keeps(self, path: bytes, is_folder: bool) -> bool:
        whole = (self.top.rstrip(b"/") + b"/" + path).decode("latin-1")
        if (name := whole.rpartition("/")[2]) == ".git":
            return False
        for regex, is_for_paths, is_for_folders, keeps in reversed(self.patterns):
            if (is_folder or not is_for_folders) and regex.fullmatch(whole if is_for_paths else name):
                return keeps
        return True

    def within(self, path: bytes, is_kept: bool) -> "GitIgnore | None":
        if not is_kept:
            return None
        return GitIgnore(self.top, (*self.patterns, *_patterns(os.path.join(self.top, path))))


def _git_folder(git: bytes) -> bytes:
    """In a submodule or a second working tree, `.git` is a file that names it."""
    if named := globs.read(git):
        git = os.path.join(os.path.dirname(git), named.removeprefix(b"gitdir:").strip())
    return os.path.join(git, (globs.read(os.path.join(git, b"commondir")) or b"").strip())


def _patterns(folder: bytes, file: bytes = b".gitignore") -> Iterator[_Pattern]:
    prefix = re.escape(folder.rstrip(b"/").decode("latin-1") + "/")
    for line in (globs.read(os.path.join(folder, file)) or b"").decode("latin-1").split("\n"):
        line = _TRAILING_SPACES.sub(r"\1", line)
        glob = line.removeprefix("!").removesuffix("/")
        # To Git a malformed pattern matches nothing.
        with contextlib.suppress(ValueError):
            if glob and not line.startswith("#"):
                regex = re.compile(prefix * ("/" in glob) + _regex(glob.removeprefix("/")), re.DOTALL)
                yield _Pattern(regex, "/" in glob, line.endswith("/"), line.startswith("!"))


def _regex(glob: str) -> str:
    parts = list(globs.tokens(glob, r"(?<![^/])\*\*+/|\*+", _NEGATIONS))
    regex = ""
    for index, token in enumerate(parts):
        starts_name = index == 0 or parts[index - 1].endswith("/")
        if token.startswith("**") and token.endswith("/"):
            regex += "(?:.*/)?"
        elif token.startswith("**") and starts_name and index == len(parts) - 1:
            regex += ".*"
        else:
            regex += "(?!/)" * (token[0] == "[") + globs.regex("*" if token[0] == "*" else token, _NEGATIONS)
    return regex
