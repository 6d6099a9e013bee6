"""Checks that the host has a job's uploads, and gives a plain job a folder with its own copy of them."""

import asyncio
import contextlib
import functools
import os
import pwd
import shutil
import stat
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from gpufleet.shim.v1.execution_service_pb2 import StartExecutionRequest
from gpufleet_rpc.errors import FailedPreconditionError, quoted
from gpufleet_shim.jobs.records import Record
from gpufleet_shim.jobs.results import Results
from gpufleet_shim.jobs.runner import BusyError
from gpufleet_shim.runtimes.docker import job_settings
from gpufleet_shim.uploads.store import UploadStore, on_disk

_Owner = tuple[int, int] | None


class OwnFiles:
    """A container gets its copy later, once it has been created."""

    def __init__(self, uploads: UploadStore, results: Results) -> None:
        self._uploads, self._results = uploads, results

    def placed(self, record: Record, request: StartExecutionRequest) -> Record:
        """The record of a new execution, with its folder if it is to have its own."""
        if record.image or not request.spec.uploads:
            return record
        folder = self._results.place_for(record)
        return replace(record, own_folder=str(folder), directory=str(folder / record.directory))

    async def prepare(self, record: Record, request: StartExecutionRequest) -> None:
        for wanted in request.spec.uploads:
            if not await self._uploads.has(record.user, wanted.upload):
                raise BusyError("Its files have not reached the host.")
        if not record.own_folder:
            return
        try:
            await self._lay_out(record, request)
        except FailedPreconditionError as error:
            raise (BusyError(str(error)) if job_settings.passing_cause(str(error)) else error) from None

    def note_ending(self, record: Record) -> None:
        if record.own_folder or (record.image and not record.is_run):
            self._results.note_ending()

    async def _lay_out(self, record: Record, request: StartExecutionRequest) -> None:
        owner, folder = await asyncio.to_thread(_owner, record.account), Path(record.own_folder)
        parent = await on_disk(lambda: self._results.make_parent(record))
        for wanted in request.spec.uploads:
            await self._uploads.lay_out(record.user, wanted.upload, parent / "next", owner)
            await on_disk(functools.partial(_put, parent / "next", folder, wanted.path, owner))
        await on_disk(lambda: _open_up(folder, request.spec.process.directory, owner))


def _owner(account: str) -> _Owner:
    """The runtime refuses an account that is missing, or that the shim cannot act as."""
    with contextlib.suppress(KeyError, ValueError):
        if account and os.geteuid() == 0:
            entry = pwd.getpwnam(account)
            return entry.pw_uid, entry.pw_gid
    return None


def _put(source: Path, folder: Path, path: str, owner: _Owner) -> None:
    names = (folder.name, *Path(path).parts)
    _merge(source, _make_folders(folder.parent, names[:-1], owner) / names[-1])


def _open_up(folder: Path, directory: str, owner: _Owner) -> None:
    _make_folders(folder.parent, (folder.name, *Path(directory).parts), owner)
    folder.chmod(0o700)
    if owner:
        folder.parent.chmod(0o711)


def _make_folders(path: Path, names: Iterable[str], owner: _Owner) -> Path:
    """It follows no link, as one might lead out."""
    for name in names:
        if not _is_folder(path := path / name):
            if os.path.lexists(path):
                raise FailedPreconditionError(
                    f"Among its files, {quoted(name)} is a file or a link, where a folder is needed."
                )
            path.mkdir()
            if owner:
                os.chown(path, *owner)
    return path


def _merge(source: Path, target: Path) -> None:
    """What comes later replaces what is there, and two folders become one."""
    if _is_folder(source) and _is_folder(target):
        for child in source.iterdir():
            _merge(child, target / child.name)
        source.rmdir()
        return
    if _is_folder(target):
        shutil.rmtree(target)
    target.unlink(missing_ok=True)
    source.rename(target)


def _is_folder(path: Path) -> bool:
    try:
        return stat.S_ISDIR(path.lstat().st_mode)
    except FileNotFoundError:
        return False
