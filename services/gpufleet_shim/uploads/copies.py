"""Keeps this host's copies of one user's binds in one project, with a record of what was sent to each.

A change is pending from `apply` until `commit` or `undo`, and its journal outlasts a crash. All of it blocks.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpufleet_files.manifest import Entry, Manifest
from gpufleet_files.writing import Contents
from gpufleet_rpc import state_files, state_json
from gpufleet_rpc.errors import GpufleetError, InvalidArgumentError
from gpufleet_shim.uploads import nesting
from gpufleet_shim.uploads.changes import Change, Entries, Place

_FORMAT = 1


@dataclass(frozen=True)
class Copy:
    """What is known of one bind's copy."""

    # Its name in the folder `files`.
    place: str
    # The path on the machine that last deployed it.
    source: str
    is_file: bool
    # It changes with all that decides what the copy should hold.
    basis: str = ""
    # The id of the list of the entries that deploys have put there.
    sent: str = ""
    # The paths, in hexadecimal, that were not brought up to date, as they are a container's.
    conflicts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Update:
    """What a deploy does to one copy."""

    copy: Copy
    # Makes the entries that it should hold from those that were sent to it.
    wanted: Callable[[Entries], Entries]
    # For a new one, the name of the bind whose copy has held its files so far, and the way down from there.
    taken_from: tuple[str, str] | None = None


@dataclass
class _Record:
    # By the name of the bind.
    copies: dict[str, Copy]


@dataclass
class _Journal:
    # The place that it was in, the way down from there, and its own place.
    moves: list[list[str]] = field(default_factory=list)
    # The place, and the ids of the lists of its entries before and after.
    changes: list[list[str]] = field(default_factory=list)


class Copies:
    """The folder of one project and user."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, folder / "files"
        self._record, self._lists = folder / "record.json", folder / "lists"
        self._pending = folder / "pending"
        self._journal, self._next_record = self._pending / "journal.json", self._pending / "record.json"

    def load(self) -> dict[str, Copy]:
        """Those that someone has removed by hand are left out, and so are sent again."""
        record = state_json.load(self._record, _Record, _FORMAT) or _Record({})
        return {name: copy for name, copy in record.copies.items() if self._place(copy).path.exists()}

    def names(self) -> list[str]:
        """Of the binds. A folder without a readable record still holds data, so it has one too."""
        with contextlib.suppress(GpufleetError, OSError):
            return list(self.load()) or ["."]
        return ["."]

    def has_ended_conflict(self, copy: Copy) -> bool:
        place = self._place(copy)
        return any(place.lacks(bytes.fromhex(path)) or place.is_emptied() for path in copy.conflicts)

    def apply(self, updates: Mapping[str, Update], contents: Contents) -> dict[str, list[bytes]]:
        """Outer binds come first. Returns the paths that stay as a container has left them, by bind."""
        self.undo()
        self.folder.parent.parent.mkdir(0o700, exist_ok=True)
        for folder in (self._lists, self._pending, self.files):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        # A user's account walks from here to its bind.
        self.files.chmod(0o711)
        copies, journal = self.load(), _Journal()
        for name, update in updates.items():
            if name not in copies or copies[name].place != update.copy.place:
                copies[name] = update.copy
                if update.taken_from:
                    self._move_out(copies, name, *update.taken_from, journal)
        staged = {}
        for name, update in updates.items():
            sent = self._entries(copies[name].sent)
            wanted, stage = update.wanted(sent), self._pending / update.copy.place
            change, left = Change.staged(self._place(update.copy), stage, sent, wanted, contents)
            journal.changes.append([update.copy.place, self._keep(change.before), self._keep(change.after)])
            staged[name] = change, left, sent, wanted
        state_json.save(self._journal, journal, _FORMAT)
        conflicts = {}
        for name, (change, left, sent, wanted) in staged.items():
            left |= change.make()
            now = {path: entry for path, entry in wanted.items() if path not in left}
            now |= {path: sent[path] for path in left if path in sent and path in wanted}
            copies[name] = replace(
                updates[name].copy,
                sent=self._keep(now),
                conflicts=[path.hex() for path in sorted(left & wanted.keys())],
            )
            conflicts[name] = sorted(path for path in left if not change.place.holds(wanted.get(path)))
        state_json.save(self._next_record, _Record(copies), _FORMAT)
        return conflicts

    def commit(self) -> None:
        if self._pending.exists():
            self._journal.unlink(missing_ok=True)
            self._settle()

    def undo(self) -> None:
        if not self._pending.exists():
            return
        if journal := state_json.load(self._journal, _Journal, _FORMAT):
            self._next_record.unlink(missing_ok=True)
            for place, before, after in reversed(journal.changes):
                lists = self._entries(before), self._entries(after)
                Change(Place(self.files / place), self._pending / place, *lists).undo()
            for outer, way, place in reversed(journal.moves):
                self._move_back(Place(self.files / outer), way.encode(), place)
            self._journal.unlink()
        self._settle()

    def _settle(self) -> None:
        """A record that waits without a journal was committed."""
        with contextlib.suppress(FileNotFoundError):
            self._next_record.replace(self._record)
            state_files.sync_folder(self.folder)
        shutil.rmtree(self._pending)
        needed = {copy.sent for copy in self.load().values()}
        for listed in self._lists.glob("*"):
            if listed.name not in needed:
                listed.unlink()
        if not any(self.files.glob("*")):
            shutil.rmtree(self.folder)

    def _move_out(self, copies: dict[str, Copy], name: str, outer: str, way: str, journal: _Journal) -> None:
        """So that what containers wrote there is still there once it is a bind of its own."""
        source, target, path = self._place(copies[outer]), self._place(copies[name]).path, way.encode()
        is_right_kind = stat.S_ISREG if copies[name].is_file else stat.S_ISDIR
        if target.exists() or not ((found := source.status(path)) and is_right_kind(found.st_mode)):
            return
        journal.moves.append([copies[outer].place, way, copies[name].place])
        state_json.save(self._journal, journal, _FORMAT)
        # It is looked at again where no container can swap it for a link.
        with source.reach(path) as (last, folder):
            os.rename(last, moved := target.with_name(f".{target.name}"), src_dir_fd=folder)
            if not is_right_kind(moved.lstat().st_mode):
                os.rename(moved, last, dst_dir_fd=folder)
                return
        moved.rename(target)
        sent = self._entries(copies[outer].sent)
        rest = {key: entry for key, entry in nesting.without(sent, [path]).items() if key != path}
        copies[name] = replace(copies[name], sent=self._keep(nesting.part_of(sent, path)))
        copies[outer] = replace(copies[outer], sent=self._keep(rest))

    def _move_back(self, outer: Place, path: bytes, place: str) -> None:
        for moved in (f".{place}", place):
            with contextlib.suppress(OSError), outer.reach(path) as (last, folder):
                if outer.lacks(path):
                    os.rename(self.files / moved, last, dst_dir_fd=folder)

    def _place(self, copy: Copy) -> Place:
        return Place(self.files / copy.place)

    def _keep(self, entries: Entries) -> str:
        if not entries:
            return ""
        listed = Manifest(entries.values())
        state_files.write_durably(self._lists / listed.id, listed.data)
        return listed.id

    def _entries(self, list_id: str) -> dict[bytes, Entry]:
        """Without its list, all that a copy holds passes for a container's work."""
        with contextlib.suppress(FileNotFoundError, InvalidArgumentError):
            if list_id:
                listed = Manifest.of_own((self._lists / list_id).read_bytes())
                return {entry.path: entry for entry in listed.entries}
        return {}
