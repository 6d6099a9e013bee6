"""Decides which copies of binds a deploy brings up to date, and from which uploads."""

import hashlib
import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpufleet.common.v1.project_pb2 import LocalBind
from gpufleet.common.v1.upload_pb2 import Upload
from gpufleet_files import mounts
from gpufleet_files.manifest import Entry
from gpufleet_files.writing import Owner
from gpufleet_shim.uploads import nesting
from gpufleet_shim.uploads.changes import Entries
from gpufleet_shim.uploads.copies import Copy


@dataclass(frozen=True)
class Goal:
    """What one copy is to hold."""

    copy: Copy
    # None leaves what was sent earlier, if anything was.
    upload: Upload | None
    # The way down to it in that upload.
    way: str
    # The ways down to what other mounts hide. The upload lacks that, so it stays as it is.
    hidden: list[str]
    # The names of the binds that lie within it, by the way down to each.
    inner: dict[str, str]
    # The name of each bind that it lies within and the way down from there, the nearest first.
    outers: list[tuple[str, str]]
    is_written: bool

    def entries(
        self, uploaded: Entries, sent: Entries, goals: Mapping[str, "Goal"], account: Owner | None
    ) -> Entries:
        found = nesting.part_of(uploaded, self.way.encode())
        if b"" in found and found[b""].is_file == self.copy.is_file and not found[b""].is_link:
            found = {path: self._for_containers(entry, account) for path, entry in found.items()}
            found = nesting.with_parts_of(found, sent, [way.encode() for way in self.hidden])
        else:
            # Docker would make it root's. Anyone may write here, as only containers reach it.
            uid, gid = account or (os.geteuid(), os.getegid())
            found = dict(sent) or {
                b"": Entry(b"", stat.S_IFDIR | (0o755 if account else 0o777), 0, b"", uid, gid)
            }
        inner = [(way.encode(), goals[name].copy.is_file) for way, name in self.inner.items()]
        return nesting.with_mount_points(found, inner)

    def _for_containers(self, entry: Entry, account: Owner | None) -> Entry:
        """A container's user can do with it what they could on the caller's machine."""
        if account:
            return entry._replace(uid=account[0], gid=account[1])
        if os.geteuid() == 0:
            return entry
        # This shim can give no file away, so everyone gets what its owner had.
        granted = entry.mode >> 6 & (0o7 if self.is_written else 0o5) if entry.uid != os.geteuid() else 0
        return entry._replace(mode=entry.mode | granted << 3 | granted, uid=os.geteuid(), gid=os.getegid())


def goals(
    binds: Mapping[str, LocalBind],
    written: set[str],
    hidden: Mapping[str, set[str]],
    kept: Mapping[str, Copy],
    account_name: str,
) -> dict[str, Goal]:
    """By name, outer ones first. A copy that is no longer bound goes on as part of one that holds it."""
    copies = {**kept, **{name: _copy(bind, kept.get(name)) for name, bind in binds.items()}}
    inner = {outer: _inner(outer, copies) for outer in copies}
    found = {}
    for name in sorted(copies, key=lambda name: sum(name in ways.values() for ways in inner.values())):
        outers = [(outer, way) for outer in copies for way, one in inner[outer].items() if one == name]
        outers.sort(key=lambda outer: len(outer[1]))
        if bound := [(one, way) for one, way in [(name, ""), *outers] if one in binds]:
            bind, way = binds[bound[0][0]], bound[0][1]
            is_seen = bind.HasField("upload") and not mounts.is_under(way, hidden.get(bind.source, ()))
            upload = bind.upload if is_seen else None
            ways = (nesting.within(f"/{way}", f"/{one}") for one in hidden.get(bind.source, ()))
            unseen = sorted(filter(None, ways))
            is_written = any(one in written for one, _ in bound)
            basis = upload and upload.id, way, unseen, sorted(inner[name]), account_name, is_written
            copy = replace(copies[name], basis=_digest(repr(basis)))
            found[name] = Goal(copy, upload, way, unseen, inner[name], outers, is_written)
    return found


def _copy(bind: LocalBind, kept: Copy | None) -> Copy:
    is_file = bind.upload.is_file if bind.HasField("upload") else bool(kept and kept.is_file)
    word = re.sub(r"[^A-Za-z0-9_.-]", "_", bind.name.rpartition("/")[2]).strip("._")[:64] or "folder"
    return Copy(f"{word}-{_digest(f'{is_file} {bind.name}')[:12]}", bind.source, is_file)


def _inner(outer: str, copies: Mapping[str, Copy]) -> dict[str, str]:
    ways = {
        nesting.within(outer, name) or nesting.within(copies[outer].source, copy.source): name
        for name, copy in copies.items()
    }
    return {way: name for way, name in ways.items() if way and not copies[outer].is_file}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
