"""The rules of `docker cp` for its two paths, and the wording of a path's failures."""

import contextlib
import errno
import os
from collections.abc import Iterator

from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError, quoted

STAGING_PREFIX = ".gpufleet-cp-"
MAX_PATH_BYTES = 4095


def check(path: str, name: str = "") -> None:
    if "\0" in path + name or len(path.encode(errors="replace")) > MAX_PATH_BYTES:
        raise InvalidArgumentError(f"A path has at most {MAX_PATH_BYTES:,} bytes, and no NUL character.")
    if "/" in name or name in (".", ".."):
        raise InvalidArgumentError(f"{quoted(name)} is no name of a file.")


def name_of(source: str) -> str:
    """The name that a copy gets in a folder. Empty if only the contents are meant, as by `folder/.`."""
    name = source.rstrip("/").rpartition("/")[2]
    return "" if name in (".", "..") else name


def asserts_folder(path: str) -> bool:
    return path.endswith("/") or not name_of(path)


def name_within(destination: str, name: str, *, is_folder: bool, onto_folder: bool | None) -> str:
    """The name that the copy takes inside the destination. Empty if it becomes the destination itself.

    `onto_folder` is None if the destination does not exist.
    """
    if onto_folder and (name or is_folder):
        return name
    if onto_folder is None and not is_folder and asserts_folder(destination):
        raise NotFoundError(f"The folder {quoted(destination)} does not exist.")
    if onto_folder is False and asserts_folder(destination):
        raise FailedPreconditionError(f"{quoted(destination)} is not a folder.")
    if onto_folder is not None:
        check_kinds(destination, is_folder=is_folder, onto_folder=onto_folder)
    return ""


def check_kinds(destination: str, *, is_folder: bool, onto_folder: bool) -> None:
    if is_folder != onto_folder:
        there, new = ("is a folder", "a file") if onto_folder else ("is not a folder", "a folder")
        raise FailedPreconditionError(f"{quoted(destination)} {there}, so {new} cannot replace it.")


def staging_name() -> str:
    return STAGING_PREFIX + os.urandom(6).hex()


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = NotFoundError if error.errno == errno.ENOENT else FailedPreconditionError
        reason = "it is a mount point" if error.errno == errno.EBUSY else error.strerror
        raise kind(f"Cannot {action} {quoted(path)}: {reason}.") from None
