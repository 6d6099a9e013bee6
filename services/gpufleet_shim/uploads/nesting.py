"""Divides a folder's entries between its own copy and those of the binds that lie within it."""

import posixpath
import stat
from collections.abc import Collection

from gpufleet_files.manifest import Entry
from gpufleet_shim.uploads.changes import Entries, above


def within(outer: str, inner: str) -> str:
    """The way down from one path to another, or nothing. Both are absolute, or both names of binds."""
    outer, inner = posixpath.normpath(outer), posixpath.normpath(inner)
    if outer == ".":
        return "" if inner.partition("/")[0] in ("", ".", "..", "~") else inner
    way = inner.removeprefix(start := outer.rstrip("/") + "/")
    return way if inner.startswith(start) and way.partition("/")[0] != ".." else ""


def part_of(entries: Entries, way: bytes) -> dict[bytes, Entry]:
    """What lies at and beneath a path, as a whole of its own."""
    if not way:
        return dict(entries)
    start = len(way) + 1
    return {
        path[start:]: entry._replace(path=path[start:])
        for path, entry in entries.items()
        if path == way or path.startswith(way + b"/")
    }


def without(entries: Entries, ways: Collection[bytes]) -> dict[bytes, Entry]:
    """Less what lies beneath these paths."""
    starts = tuple(way + b"/" for way in ways)
    return {path: entry for path, entry in entries.items() if not path.startswith(starts)}


def with_parts_of(entries: Entries, others: Entries, ways: Collection[bytes]) -> dict[bytes, Entry]:
    """With what the others have at and beneath these paths, where it has a folder for that."""
    found, starts = dict(entries), tuple(way + b"/" for way in ways)
    for path in sorted(path for path in others if (path + b"/").startswith(starts)):
        if (parent := found.get(path.rpartition(b"/")[0])) and parent.is_folder:
            found.setdefault(path, others[path])
    return found


def with_mount_points(entries: Entries, inner: Collection[tuple[bytes, bool]]) -> dict[bytes, Entry]:
    """For each way down and whether it leads to a file. Docker could make none in a read-only mount."""
    found, top = dict(entries), entries[b""]
    for way, is_file in inner:
        if not all(found.setdefault(path, top._replace(path=path)).is_folder for path in above(way)):
            continue
        point = top._replace(path=way, mode=stat.S_IFREG | 0o644 if is_file else top.mode)
        # A file stays empty, as replacing it would take the mount away from a running container.
        if found.setdefault(way, point).is_file:
            found[way] = point
    return without(found, [way for way, _ in inner])
