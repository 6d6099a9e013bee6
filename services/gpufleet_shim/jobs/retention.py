"""Deletes the oldest of the acknowledged executions, with their logs, and makes room on a full disk."""

import asyncio
import contextlib
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator

from gpufleet_rpc import lifecycle, logs
from gpufleet_shim.jobs.records import RecordStore
from gpufleet_shim.runtimes import log_files

KEPT_SECONDS = 30 * 24 * 3600
MAX_KEPT = 20_000
MAX_KEPT_BYTES = 4 * 2**30
# A pass looks at every folder, so it waits for a sweep's other endings, and for the shim to be up.
PAUSE_SECONDS = 60.0
# A disk is nearly full with less than this free, or less than an eighth of it if that is smaller.
ROOM_BYTES = 16 * 2**20
ROOM_CHECK_SECONDS = 5.0
# To drop a log of one block would gain next to nothing.
_SMALL_LOG_BYTES = 4096

log = logs.logger("shim")


class Retention:
    """Makes a pass after each acknowledgement, and when the oldest execution has been kept long enough."""

    def __init__(self, store: RecordStore, ended_ids: Callable[[], Collection[str]]) -> None:
        """`ended_ids` gives those that have ended, of the executions that the store has as reported."""
        self._store, self._ended_ids = store, ended_ids
        self._is_due, self._may_gain_room = asyncio.Event(), asyncio.Event()
        self._making_room = asyncio.Lock()
        if store.root.exists():
            self._is_due.set()
            self._may_gain_room.set()

    def expect_more(self) -> None:
        self._is_due.set()

    def note_ending(self) -> None:
        self._may_gain_room.set()

    async def make_room(self) -> None:
        """If the disk is nearly full, drops the oldest logs of executions that have ended."""
        async with self._making_room:
            with contextlib.suppress(OSError):
                if self._may_gain_room.is_set() and self._lacks_room():
                    self._may_gain_room.clear()
                    ended = self._ended_ids()
                    if await lifecycle.in_daemon_thread(lambda: self._free(ended)):
                        self._may_gain_room.set()

    async def keep_making_room(self) -> None:
        """For the jobs that run, and for all else that the shim saves."""
        while True:
            await self._may_gain_room.wait()
            await asyncio.sleep(ROOM_CHECK_SECONDS)
            await self.make_room()

    async def keep_pruning(self) -> None:
        wait = None
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._is_due.wait()
            await asyncio.sleep(PAUSE_SECONDS)
            self._is_due.clear()
            with contextlib.suppress(OSError):
                wait = await lifecycle.in_daemon_thread(lambda: self._prune(MAX_KEPT_BYTES))

    def _lacks_room(self) -> bool:
        total, used, free = shutil.disk_usage(self._store.root)
        # Root may use the blocks that a file system reserves.
        return (free if os.geteuid() else total - used) < min(ROOM_BYTES, total // 8)

    def _free(self, ended: Collection[str]) -> bool:
        """Returns whether there is room now."""
        for _, _, name in sorted(self._kept(ended)):
            if log_files.log_bytes(folder := self._store.folder(name)) > _SMALL_LOG_BYTES:
                with contextlib.suppress(OSError):
                    log_files.drop_log(folder)
                    log.warning("a log was dropped, as the disk is nearly full", execution=name)
                if not self._lacks_room():
                    return True
        # Records go only if it is they that fill the disk.
        self._prune(shutil.disk_usage(self._store.root).total // 2)
        return not self._lacks_room()

    def _prune(self, max_bytes: int) -> float | None:
        """Returns how long it is until another is too old."""
        now, total, wait = time.time(), 0, None
        for count, (end_time, size, name) in enumerate(sorted(self._kept(), reverse=True), 1):
            total += size
            if count > MAX_KEPT or total > max_bytes or end_time < now - KEPT_SECONDS:
                if not self._store.reported_path(name).exists():
                    shutil.rmtree(self._store.folder(name), ignore_errors=True)
            else:
                wait = end_time + KEPT_SECONDS - now
        return wait

    def _kept(self, ended: Collection[str] = ()) -> Iterator[tuple[float, int, str]]:
        """When each was last written to, its bytes on disk, and its id."""
        # In this order, as an execution has a record before it has a folder.
        names = [path.name for path in self._store.root.iterdir()]
        reported = set(self._store.reported_ids()).difference(ended)
        for name in names:
            if name not in reported and not name.startswith("."):
                with contextlib.suppress(OSError), os.scandir(self._store.folder(name)) as entries:
                    files = [entry.stat(follow_symlinks=False) for entry in entries]
                    end_time = max((file.st_mtime for file in files), default=0)
                    yield end_time, sum(file.st_blocks * 512 for file in files), name
