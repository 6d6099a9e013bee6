"""Changes the files of a bind while containers may write to it, and can change them back.

No link is followed, and only what is still as it was sent is replaced or removed. Both the new files and
copies of the old ones are staged first, so the change and its undoing need no more room.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from gpufleet_files import writing
from gpufleet_files.manifest import BLOCK_BYTES, Entry, digest

Entries = Mapping[bytes, Entry]

_EMPTY = Entry(b"", stat.S_IFREG)
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# Beyond this many files, one sync of the file system is quicker than one for each.
_MOST_SYNCED = 100
# What a container has done to a path, or does to it at this moment.
_IN_THE_WAY = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENOTEMPTY, errno.EEXIST)
_NOT_OURS = (errno.EACCES, errno.EPERM, errno.EBUSY, errno.EXDEV, errno.ETXTBSY)


class Place:
    """The file or folder that containers mount. None of them can reach the folder that holds it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def reach(self, path: bytes) -> Iterator[tuple[bytes, int]]:
        """The last name of a path in it, and the open folder that holds that."""
        *above, name = [os.fsencode(self.path.name), *filter(None, path.split(b"/"))]
        folder = os.open(self.path.parent, _FOLDER)
        try:
            for step in above:
                folder, outer = os.open(step, _FOLDER, dir_fd=folder), folder
                os.close(outer)
            yield name, folder
        finally:
            os.close(folder)

    def status(self, path: bytes) -> os.stat_result | None:
        with _unless_in_the_way(), self.reach(path) as (name, folder):
            return os.lstat(name, dir_fd=folder)
        return None

    def lacks(self, path: bytes) -> bool:
        """Whether nothing is there, and nothing is in the way of putting it there."""
        try:
            with self.reach(path) as (name, folder):
                os.lstat(name, dir_fd=folder)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return False

    def is_emptied(self) -> bool:
        """A file that is bound by itself cannot be removed in a container, so this is how it is given up."""
        return self.holds(_EMPTY)

    def holds(self, entry: Entry | None) -> bool:
        """Whether it has that content, whatever its mode and owner."""
        found = entry and self.status(entry.path)
        if not (entry and found and stat.S_IFMT(found.st_mode) == stat.S_IFMT(entry.mode)):
            return False
        if entry.is_folder or found.st_size != entry.size:
            return entry.is_folder
        with _unless_in_the_way():
            if entry.is_file:
                return b"".join(map(digest, self.contents(entry))) == entry.content
            with self.reach(entry.path) as (name, folder):
                return os.readlink(name, dir_fd=folder) == entry.content
        return False

    def contents(self, entry: Entry) -> Iterator[bytes]:
        with self._opened(entry.path) as file:
            # One byte more shows that it has grown.
            for _ in range(entry.size // BLOCK_BYTES + 1):
                if block := file.read(BLOCK_BYTES):
                    yield block

    def _opened(self, path: bytes) -> BinaryIO:
        """Looks before it opens, as opening a device or a FIFO has effects."""
        with self.reach(path) as (name, folder):
            bare = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        try:
            if not stat.S_ISREG(os.fstat(bare).st_mode):
                raise OSError(errno.ELOOP, "It is no longer a file")
            return open(f"/proc/self/fd/{bare}", "rb")
        finally:
            os.close(bare)


class Change:
    """From some entries of a place to others. Its stage holds them, each as the very file that is put in."""

    def __init__(self, place: Place, stage: Path, before: Entries, after: Entries) -> None:
        self.place, self._stage, self.before, self.after = place, stage, before, after

    @classmethod
    def staged(
        cls, place: Place, stage: Path, sent: Entries, wanted: Entries, contents: writing.Contents
    ) -> tuple["Change", set[bytes]]:
        """Changes nothing yet. Also returns the paths that it will leave, as they are a container's."""
        before, after, left = dict[bytes, Entry](), dict[bytes, Entry](), set[bytes]()
        differing = {path for path in sent.keys() | wanted.keys() if sent.get(path) != wanted.get(path)}
        # A container may have removed the folders on the way.
        for path in differing.union(*(above(path) for path in differing & wanted.keys())):
            old, new, found = sent.get(path), wanted.get(path), place.status(path)
            if found and not path and place.is_emptied():
                old = _as_found(_EMPTY, found)
            if found and old and place.holds(old):
                if old != new:
                    before[path] = _as_found(old, found)
                if old != new and new:
                    is_given_away = (old.uid, old.gid) != (found.st_uid, found.st_gid)
                    after[path] = new._replace(uid=found.st_uid, gid=found.st_gid) if is_given_away else new
            # A sent file that a container changed is the sender's again once both have the same.
            elif found and not (new and (old or new.is_folder) and place.holds(new)):
                left.add(path)
            elif new and not found:
                after[path] = new
        _stage(stage / "before", before, place.contents)
        _stage(stage / "after", after, contents)
        return cls(place, stage, before, after), left

    def make(self) -> set[bytes]:
        """Returns the paths that a container has taken meanwhile."""
        return self._swap(self.before, self.after, self._stage / "after")

    def undo(self) -> None:
        """It may have been made in part, or undone in part."""
        self._swap(self.after, self.before, self._stage / "before")

    def _swap(self, present: Entries, wanted: Entries, staged: Path) -> set[bytes]:
        for path, old in sorted(present.items(), reverse=True):
            if (path not in wanted or wanted[path].is_folder != old.is_folder) and self.place.holds(old):
                with _unless_in_the_way(), self.place.reach(path) as (name, folder):
                    (os.rmdir if old.is_folder else os.unlink)(name, dir_fd=folder)
        left = set(wanted)
        for path, new in sorted(wanted.items()):
            with _unless_in_the_way():
                if self._put(present.get(path), new, staged / _staged_name(path)):
                    left.remove(path)
        return left

    def _put(self, old: Entry | None, new: Entry, staged: Path) -> bool:
        place, is_free = self.place, not self.place.status(new.path)
        # It is there only while a bound file is neither the old one nor the new.
        torn = self._stage / "torn"
        if not (is_free or place.holds(old) or torn.exists()):
            return False
        with place.reach(new.path) as (name, folder):
            if is_free or (new.path and not new.is_folder):
                os.rename(staged, name, dst_dir_fd=folder)
            elif new.is_folder:
                _set_access(os.open(name, _FOLDER, dir_fd=folder), new)
            else:
                # A container keeps the very file that it has mounted, and would never see another.
                place.path.chmod(place.path.stat().st_mode | stat.S_IWUSR)
                with staged.open("rb") as source, place.path.open("r+b") as target:
                    torn.touch()
                    if new.size:
                        os.posix_fallocate(target.fileno(), 0, new.size)
                    shutil.copyfileobj(source, target)
                    target.truncate()
                    os.fsync(target.fileno())
                    _set_access(os.dup(target.fileno()), new)
                torn.unlink()
        return True


def above(path: bytes) -> list[bytes]:
    """The folders that hold it, the top one first."""
    names = path.split(b"/")
    return [b"/".join(names[:count]) for count in range(len(names))] if path else []


def _as_found(entry: Entry, found: os.stat_result) -> Entry:
    return entry._replace(mode=found.st_mode & ~0o7000, uid=found.st_uid, gid=found.st_gid)


def _stage(stage: Path, entries: Entries, contents: writing.Contents) -> None:
    stage.mkdir(parents=True)
    folder = os.open(stage, _FOLDER)
    try:
        for path, entry in entries.items():
            owner = (entry.uid, entry.gid) if os.geteuid() == 0 else None
            writing.write(entry, name := _staged_name(path).encode(), folder, contents, owner)
            # After a loss of power, an empty file would pass for a container's work.
            if entry.is_file and len(entries) <= _MOST_SYNCED:
                with contextlib.suppress(PermissionError), open(os.open(name, 0, dir_fd=folder)) as file:
                    os.fsync(file)
        if len(entries) > _MOST_SYNCED:
            import ctypes

            # `os.sync` would wait for every file server too.
            ctypes.CDLL(None).syncfs(folder)
    finally:
        os.close(folder)


def _staged_name(path: bytes) -> str:
    return digest(path).hex()


def _set_access(opened: int, entry: Entry) -> None:
    """Closes it."""
    try:
        if os.geteuid() == 0:
            os.fchown(opened, entry.uid, entry.gid)
        with contextlib.suppress(PermissionError):
            os.fchmod(opened, writing.permissions(entry))
    finally:
        os.close(opened)


@contextlib.contextmanager
def _unless_in_the_way() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (*_IN_THE_WAY, *_NOT_OURS):
            raise
