"""Writes the entries of a manifest to a disk."""

import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from gpufleet_files.manifest import Entry, Manifest

# Gives a file's content, in parts.
Contents = Callable[[Entry], Iterable[bytes]]
# A uid and a gid.
Owner = tuple[int, int]


def write(entry: Entry, name: bytes, folder: int, contents: Contents, owner: Owner | None) -> None:
    """Makes one entry under a name that is free, where nobody else can write."""
    if entry.is_link:
        os.symlink(entry.content, name, dir_fd=folder)
    elif entry.is_folder:
        os.mkdir(name, dir_fd=folder)
    else:
        with os.fdopen(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder), "wb") as file:
            file.writelines(contents(entry))
    if not entry.is_link:
        os.chmod(name, permissions(entry), dir_fd=folder)
    if owner:
        os.chown(name, *owner, dir_fd=folder, follow_symlinks=False)


def permissions(entry: Entry) -> int:
    """A folder's owner can always write to it, or nothing could be put in it or removed."""
    return entry.mode & 0o777 | 0o700 * entry.is_folder


def lay_out(manifest: Manifest, path: Path, contents: Contents, owner: Owner | None = None) -> None:
    """Makes `path` the file or the folder, whole or not at all."""
    stage = path.with_name(f".{os.urandom(8).hex()}.partial")
    stage.mkdir(0o700)
    folder = os.open(stage, os.O_RDONLY)
    try:
        for entry in manifest.entries:
            write(entry, (b"t/" + entry.path).rstrip(b"/"), folder, contents, owner)
        (stage / "t").rename(path)
    finally:
        os.close(folder)
        shutil.rmtree(stage, ignore_errors=True)
