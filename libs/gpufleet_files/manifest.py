"""Describes a file or a folder as it was at one moment, and checks such a description from elsewhere."""

import functools
import hashlib
import re
import stat
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpufleet_files.sizes import shown
from gpufleet_rpc.errors import InvalidArgumentError

MAX_BYTES = 2**30
# Links count as files. There may be as many folders again.
MAX_FILES = 100_000
MAX_MANIFEST_BYTES = 2**25
MAX_DEPTH = 200
# What one user keeps in one place.
QUOTA_BYTES = 10 * 2**30
BLOCK_BYTES = 2**20

_FORMAT = b"gpufleet manifest 1\n"
# The mode, uid, gid and size, and the length of the path.
_HEAD = struct.Struct(">HIIQH")
_DIGEST_BYTES = 32
_LONGEST_NAME, _LONGEST_PATH = 255, 4095
_MOST_HOPS, _MOST_STEPS = 40, 512


class Entry(NamedTuple):
    """A file, a folder or a link."""

    # From the top, which itself has an empty path.
    path: bytes
    # Its kind and permissions, as `stat` has them. Setuid, setgid and sticky bits are never sent.
    mode: int
    # Of a file, or of a link's target.
    size: int = 0
    # A link's target, or the digests of a file's blocks in a row.
    content: bytes = b""
    uid: int = 0
    gid: int = 0

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    def blocks(self) -> Iterator[tuple[bytes, int]]:
        """The digest and the size of each."""
        for index, offset in enumerate(range(0, self.size if self.is_file else 0, BLOCK_BYTES)):
            start = index * _DIGEST_BYTES
            yield self.content[start : start + _DIGEST_BYTES], min(BLOCK_BYTES, self.size - offset)


class Manifest:
    """The entries of an upload, in order of path. So each comes after the folder that holds it."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = sorted(entries)

    @classmethod
    def parse(cls, data: bytes) -> "Manifest":
        """Refuses all that a scan could not have made, such as a path that leads out or through a link."""
        manifest = cls(_checked(_entries(data)))
        if not manifest.entries:
            raise _invalid("it is empty")
        if manifest.size_bytes > MAX_BYTES:
            raise _invalid("its files are larger than the limit")
        sizes = manifest.blocks
        if any(sizes[name] != size for entry in manifest.entries for name, size in entry.blocks()):
            raise _invalid("one block has two sizes")
        return manifest

    @classmethod
    def of_own(cls, data: bytes) -> "Manifest":
        """For entries that this program has stored, which need not make up a whole folder."""
        return cls(_entries(data))

    @functools.cached_property
    def data(self) -> bytes:
        return _FORMAT + b"".join(
            _HEAD.pack(entry.mode, entry.uid, entry.gid, entry.size, len(entry.path))
            + entry.path
            + entry.content
            for entry in self.entries
        )

    @functools.cached_property
    def id(self) -> str:
        return digest(self.data).hex()

    @functools.cached_property
    def blocks(self) -> dict[bytes, int]:
        """The size of each distinct block by its digest, in the order in which they are sent."""
        return dict(block for entry in self.entries for block in entry.blocks())

    @property
    def size_bytes(self) -> int:
        return sum(entry.size for entry in self.entries if entry.is_file)

    @property
    def file_count(self) -> int:
        return sum(not entry.is_folder for entry in self.entries)

    @property
    def is_file(self) -> bool:
        return self.entries[0].is_file

    def check_links(self) -> None:
        """Refuses a link that leads out of the folder, but for those of a Python virtual environment."""
        links = {entry.path: entry.content for entry in self.entries if entry.is_link}
        marks = (entry.path.rpartition(b"/") for entry in self.entries)
        environments = {top + slash + b"bin" for top, slash, name in marks if name == b"pyvenv.cfg"}
        for path, target in links.items():
            if path.rpartition(b"/")[0] not in environments and _leads_out(path, links):
                raise InvalidArgumentError(
                    f"The link {shown(path)} leads out of the folder, to {shown(target)}."
                )


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def check_id(upload_id: str) -> None:
    if not re.fullmatch("[0-9a-f]{64}", upload_id):
        raise InvalidArgumentError("An upload's id is 64 hexadecimal digits.")


def _entries(data: bytes) -> Iterator[Entry]:
    if not data.startswith(_FORMAT):
        raise _invalid("its format is unknown")
    position = len(_FORMAT)
    while position < len(data):
        if (start := position + _HEAD.size) > len(data):
            raise _invalid("it is cut short")
        mode, uid, gid, size, length = _HEAD.unpack_from(data, position)
        middle = start + length
        position = middle + (-(-size // BLOCK_BYTES) * _DIGEST_BYTES if stat.S_ISREG(mode) else size)
        if position > len(data):
            raise _invalid("it is cut short")
        yield Entry(data[start:middle], mode, size, data[middle:position], uid, gid)


def _checked(entries: Iterable[Entry]) -> Iterator[Entry]:
    folders, last = set[bytes](), None
    for count, entry in enumerate(entries):
        path = entry.path
        parent, slash, name = path.rpartition(b"/")
        if last is None:
            is_placed = not path and not entry.is_link
        else:
            is_name = name not in (b"", b".", b"..") and b"\0" not in name and len(name) <= _LONGEST_NAME
            is_placed = is_name and path > last and parent in folders and bool(parent) == bool(slash)
        if not is_placed:
            raise _invalid(f"{shown(path)} is no path within its folder")
        if len(path) > _LONGEST_PATH or path.count(b"/") >= MAX_DEPTH:
            raise _invalid(f"{shown(path)} lies too deep")
        is_link = entry.is_link and 0 < entry.size <= _LONGEST_PATH and b"\0" not in entry.content
        if entry.mode & 0o7000 or not (entry.is_file or is_link or (entry.is_folder and not entry.size)):
            raise _invalid(f"{shown(path)} is no plain file, folder or link")
        if entry.is_folder:
            folders.add(path)
        if max(len(folders) - 1, count + 1 - len(folders)) > MAX_FILES:
            raise _invalid("it has more files than the limit")
        last = path
        yield entry


def _leads_out(link: bytes, links: dict[bytes, bytes]) -> bool:
    """Follows it as the kernel would, as `..` after another link is not where it seems to be."""
    *place, name = link.split(b"/")
    ahead, hops = [name], 0
    for _ in range(_MOST_STEPS):
        if not ahead or hops > _MOST_HOPS:
            return False
        name = ahead.pop()
        if name == b"..":
            if not place:
                return True
            place.pop()
        elif target := links.get(b"/".join([*place, name])):
            if target.startswith(b"/"):
                return True
            ahead += reversed(target.split(b"/"))
            hops += 1
        elif name not in (b"", b"."):
            place.append(name)
    return True


def _invalid(why: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"The upload's list of files is refused: {why}.")
