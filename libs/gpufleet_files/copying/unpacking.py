"""Unpacks an archive beside its destination, and renames the files into place once all have arrived."""

import contextlib
import os
import shutil
import stat
import tarfile
from collections.abc import Iterable
from typing import NamedTuple

from gpufleet_files.copying import paths
from gpufleet_files.copying.reading import Entry
from gpufleet_rpc.errors import FailedPreconditionError, quoted


class _Folder(NamedTuple):
    path: str
    # None for one that was there already, which keeps its mode.
    info: tarfile.TarInfo | None = None


def unpack(entries: Iterable[Entry], destination: str, name: str) -> None:
    """`name` is as from `paths.name_of`. It never writes through a link beneath the destination."""
    with contextlib.closing(_Staging(destination, name)) as staging:
        for entry in entries:
            staging.add(entry)
        staging.commit()


class _Staging:
    """Gives each folder that exists a hidden one for what is new in it, as it may be a mount of its own."""

    def __init__(self, destination: str, name: str) -> None:
        self._destination, self._name = destination, name
        # The copy's real path, and that path as the caller would write it.
        self._top = self._shown = ""
        # The folders that lead to the last entry.
        self._open: list[_Folder] = []
        self._hidden: dict[str, str] = {}

    def add(self, entry: Entry) -> None:
        if not entry.parts:
            self._find_top(entry.info.isdir())
        shown = os.path.join(self._shown, *entry.parts)
        with paths.explained("write", shown):
            self._leave_folders(len(entry.parts) + 1)
            parent, name = self._open[-1], entry.parts[-1] if entry.parts else os.path.basename(self._top)
            path = os.path.join(parent.path, name)
            if parent.info is None:
                if _is_merged(path, shown, entry.info.isdir()):
                    self._open.append(_Folder(path))
                    return
                path = os.path.join(self._hidden_in(parent.path), name)
            self._create(path, entry)

    def commit(self) -> None:
        with paths.explained("write", self._shown):
            self._leave_folders(0)
        for folder, hidden in self._hidden.items():
            # A listing may skip names while others are taken out of it.
            while self._move_out(hidden, folder):
                pass

    def close(self) -> None:
        for hidden in self._hidden.values():
            for parent, folders, _ in os.walk(hidden):
                for path in (os.path.join(parent, name) for name in folders):
                    with contextlib.suppress(OSError):
                        if not os.path.islink(path):
                            os.chmod(path, 0o700)
            shutil.rmtree(hidden, ignore_errors=True)

    def _find_top(self, is_folder: bool) -> None:
        with paths.explained("write", self._destination):
            real = os.path.realpath(self._destination)
            onto_folder = os.path.isdir(real) if os.path.lexists(real) else None
        name = paths.name_within(self._destination, self._name, is_folder=is_folder, onto_folder=onto_folder)
        self._top = os.path.join(real, name) if name else real
        self._shown = os.path.join(self._destination, name) if name else self._destination
        self._open.append(_Folder(os.path.dirname(self._top)))

    def _leave_folders(self, depth: int) -> None:
        """A folder gets its mode and its time after its contents."""
        while len(self._open) > depth:
            if (folder := self._open.pop()).info:
                _set_mode_and_time(folder.path, folder.info)

    def _hidden_in(self, folder: str) -> str:
        if folder not in self._hidden:
            self._hidden[folder] = os.path.join(folder, paths.staging_name())
            os.mkdir(self._hidden[folder], 0o700)
        return self._hidden[folder]

    def _create(self, path: str, entry: Entry) -> None:
        """Each call fails if something has that name, so no entry is written through an earlier one."""
        info = entry.info
        if info.isdir():
            os.mkdir(path, 0o700)
            self._open.append(_Folder(path, info))
            return
        if info.issym():
            os.symlink(info.linkname, path)
        elif info.islnk():
            os.link(self._original_of(entry), path)
        else:
            with open(path, "xb") as file:
                file.writelines(entry.content)
        _set_mode_and_time(path, info)

    def _original_of(self, entry: Entry) -> str:
        """Where the file of a hard link was staged."""
        folder = os.path.dirname(self._top)
        parts = (os.path.basename(self._top), *entry.original)
        for depth, name in enumerate(parts):
            if hidden := self._hidden.get(folder):
                path = os.path.join(hidden, *parts[depth:])
                if os.path.isfile(path) and os.path.realpath(path) == path:
                    return path
            folder = os.path.join(folder, name) if name else folder
        raise FailedPreconditionError(
            f"In the archive, {quoted(entry.info.name)} is a hard link to no file that came before it."
        )

    def _move_out(self, hidden: str, folder: str) -> bool:
        has_moved = False
        with paths.explained("write", folder), os.scandir(hidden) as staged:
            for entry in staged:
                path, mode = os.path.join(folder, entry.name), entry.stat(follow_symlinks=False).st_mode
                # A folder can move only while it is writable.
                is_locked = stat.S_ISDIR(mode) and not mode & stat.S_IWUSR
                with paths.explained("replace", path):
                    if is_locked:
                        os.chmod(entry.path, 0o700)
                    os.rename(entry.path, path)
                    if is_locked:
                        os.chmod(path, stat.S_IMODE(mode))
                has_moved = True
        return has_moved


def _is_merged(path: str, shown: str, is_folder: bool) -> bool:
    """Whether a folder is there that takes the entry's contents. Raises if what is there must stay."""
    try:
        mode = os.lstat(path).st_mode
    except FileNotFoundError:
        return False
    paths.check_kinds(shown, is_folder=is_folder, onto_folder=stat.S_ISDIR(mode))
    if not (is_folder or stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
        raise FailedPreconditionError(
            f"{quoted(shown)} is a device, a pipe or a socket, and is not replaced."
        )
    return is_folder


def _set_mode_and_time(path: str, info: tarfile.TarInfo) -> None:
    # Some file systems have neither, and an archive may hold a time that none has.
    with contextlib.suppress(PermissionError, OverflowError, ValueError):
        if not info.issym():
            os.chmod(path, info.mode)
        os.utime(path, (info.mtime, info.mtime), follow_symlinks=False)
