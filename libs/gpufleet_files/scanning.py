"""Makes the manifest of a file or a folder of this machine, and reads its blocks to send them."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterable, Iterator
from typing import BinaryIO

from gpufleet_files import manifest
from gpufleet_files.manifest import BLOCK_BYTES, Entry, Manifest
from gpufleet_files.sizes import shown, size
from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError


class TooLargeError(InvalidArgumentError):
    """A folder is past a limit. The caller adds advice."""


class Rules:
    """Says what is left out of one folder. These leave out nothing."""

    def keeps(self, path: bytes, is_folder: bool) -> bool:
        return True

    def within(self, path: bytes, is_kept: bool) -> "Rules | None":
        """The rules for a folder in this one. None if nothing in it is kept."""
        return self


class Hidden(Rules):
    """Leaves out what other mounts hide. Only a file or an empty folder stays, for them to be mounted on."""

    def __init__(self, top: str, ways: Collection[str]) -> None:
        self._top, self._ways = os.fsencode(top), set(map(os.fsencode, ways))

    def keeps(self, path: bytes, is_folder: bool) -> bool:
        return path not in self._ways or not os.path.islink(_joined(self._top, path))

    def within(self, path: bytes, is_kept: bool) -> "Hidden | None":
        return None if path in self._ways else self


class Snapshot:
    """A file or a folder with its manifest. Its contents stay where they are until they are sent."""

    def __init__(self, top: str | os.PathLike[str], entries: Iterable[Entry]) -> None:
        """Reads the files of a `listing`."""
        self._top = os.path.realpath(os.fsencode(top))
        self.manifest = Manifest(self._with_digests(entry) if entry.is_file else entry for entry in entries)
        if len(self.manifest.data) > manifest.MAX_MANIFEST_BYTES:
            raise TooLargeError(f"Its names take more than {size(manifest.MAX_MANIFEST_BYTES)}.")

    def read(self, digests: Iterable[bytes]) -> Iterator[bytes]:
        places = {
            name: (entry, index * BLOCK_BYTES, length)
            for entry in self.manifest.entries
            for index, (name, length) in enumerate(entry.blocks())
        }
        for name in digests:
            entry, offset, length = places[name]
            with self._opened(entry) as file:
                block = os.pread(file.fileno(), length, offset)
            if manifest.digest(block) != name:
                raise self._changed(entry)
            yield block

    def _with_digests(self, entry: Entry) -> Entry:
        digests = []
        with self._opened(entry) as file:
            for offset in range(0, entry.size, BLOCK_BYTES):
                length = min(BLOCK_BYTES, entry.size - offset)
                if len(block := file.read(length)) != length:
                    raise self._changed(entry)
                digests.append(manifest.digest(block))
        return entry._replace(content=b"".join(digests))

    @contextlib.contextmanager
    def _opened(self, entry: Entry) -> Iterator[BinaryIO]:
        path = _joined(self._top, entry.path)
        try:
            # It may have become a link or a FIFO since it was listed.
            with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise self._changed(entry)
                yield file
        except FileNotFoundError:
            raise self._changed(entry) from None
        except OSError as error:
            raise unreadable(path, error) from None

    def _changed(self, entry: Entry) -> FailedPreconditionError:
        return FailedPreconditionError(
            f"{shown(_joined(self._top, entry.path))} changed while it was being sent. "
            "Try again when nothing writes to it."
        )


def listing(
    top: str | os.PathLike[str],
    rules: Rules | None = None,
    *,
    with_owners: bool = False,
    most: tuple[int, int] | None = None,
) -> list[Entry]:
    """Lists it and reads no file. It stops at the limits, or at `most` files and bytes.

    Only `top` itself is followed if it is a link. Sockets, FIFOs and devices are left out.
    """
    most_files, most_bytes = most or (manifest.MAX_FILES, manifest.MAX_BYTES)
    entries, files, folders, total = [], 0, -1, 0
    for path, status, target in _walk(os.fsencode(top), rules or Rules()):
        owner = (status.st_uid, status.st_gid) if with_owners else (0, 0)
        length = status.st_size if stat.S_ISREG(status.st_mode) else len(target)
        entry = Entry(path, status.st_mode & ~0o7000, length, target, *owner)
        entries.append(entry)
        files, folders = files + (not entry.is_folder), folders + entry.is_folder
        total += entry.size * entry.is_file
        if total > most_bytes:
            largest = max(entries, key=lambda entry: entry.size)
            example = f", with {shown(largest.path)} of {size(largest.size)}" if largest.path else ""
            raise TooLargeError(f"It is larger than the limit of {size(most_bytes)}{example}.")
        if max(files, folders) > most_files:
            raise TooLargeError(f"It has more files or folders than the limit of {most_files:,}.")
    return entries


def with_relative_links(top: str, entries: Iterable[Entry]) -> Iterator[Entry]:
    """An absolute link to something in the folder then leads there wherever the folder is."""
    starts = {os.fsencode(path).rstrip(b"/") + b"/" for path in (os.path.abspath(top), os.path.realpath(top))}
    for entry in entries:
        start = entry.is_link and next(filter((entry.content + b"/").startswith, starts), None)
        if start:
            target = b"../" * entry.path.count(b"/") + entry.content[len(start) :].lstrip(b"/") or b"."
            yield entry._replace(size=len(target), content=target)
        else:
            yield entry


def unreadable(path: bytes, error: OSError) -> InvalidArgumentError:
    return InvalidArgumentError(f"Cannot read {shown(path)}: {error.strerror}.")


_Found = tuple[bytes, os.stat_result, bytes]


def _walk(top: bytes, rules: Rules) -> Iterator[_Found]:
    try:
        status = os.stat(top)
    except OSError as error:
        raise unreadable(top, error) from None
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise InvalidArgumentError(f"{shown(top)} is neither a file nor a folder.")
    yield b"", status, b""
    if stat.S_ISDIR(status.st_mode):
        yield from _contents(top, b"", rules)


def _contents(top: bytes, folder: bytes, rules: Rules) -> Iterator[_Found]:
    if folder.count(b"/") + 1 >= manifest.MAX_DEPTH:
        raise TooLargeError(f"Its folders lie deeper than the limit of {manifest.MAX_DEPTH}.")
    try:
        with os.scandir(_joined(top, folder)) as children:
            for child in children:
                # What goes away meanwhile is not part of it.
                with contextlib.suppress(FileNotFoundError):
                    yield from _child(top, _joined(folder, child.name), child, rules)
    except FileNotFoundError:
        return
    except OSError as error:
        raise unreadable(error.filename or _joined(top, folder), error) from None


def _child(top: bytes, path: bytes, child: os.DirEntry[bytes], rules: Rules) -> Iterator[_Found]:
    is_folder = child.is_dir(follow_symlinks=False)
    is_kept = rules.keeps(path, is_folder)
    if is_kept and (is_folder or child.is_symlink() or child.is_file()):
        yield path, child.stat(follow_symlinks=False), os.readlink(child.path) if child.is_symlink() else b""
    if is_folder and (inner := rules.within(path, is_kept)):
        for found in _contents(top, path, inner):
            if not is_kept:
                is_kept = True
                yield path, child.stat(follow_symlinks=False), b""
            yield found


def _joined(folder: bytes, name: bytes) -> bytes:
    return folder + b"/" + name if folder and name else folder or name
