"""Checks where a job wants its uploads. The inventory and the shim both do."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from gpufleet_rpc.errors import InvalidArgumentError, quoted

MAX_UPLOADS = 64
# Where a container has the folder that it starts in, unless something names another place.
WORKSPACE = "/workspace"
_LONGEST_PATH = 1024


def check(places: Iterable[tuple[str, bool]], directory: str | None) -> None:
    """`places` has each one's path, and whether it is a file. Only a plain process has a `directory`."""
    for count, (path, is_file) in enumerate(places, 1):
        if count > MAX_UPLOADS:
            raise InvalidArgumentError(f"A job has at most {MAX_UPLOADS} uploads.")
        _check_text(path)
        if is_file and (PurePosixPath(path).name in ("", "..") or path == "~"):
            raise InvalidArgumentError(f"A file needs a path that ends in its name, unlike {quoted(path)}.")
        if directory is not None:
            _check_within(path, "Its files cannot be put at")
    if directory is not None:
        _check_text(directory)
        _check_within(directory, "It cannot start in")


def _check_text(path: str) -> None:
    if len(path) > _LONGEST_PATH or "\0" in path:
        raise InvalidArgumentError(f"A path holds up to {_LONGEST_PATH} characters, and no null character.")


def _check_within(path: str, opening: str) -> None:
    parts = PurePosixPath(path).parts
    if path.startswith("/") or ".." in parts or parts[:1] == ("~",):
        raise InvalidArgumentError(
            f"{opening} {quoted(path)}, as a plain process with uploads has a folder of its own. "
            "Give a path within that."
        )
