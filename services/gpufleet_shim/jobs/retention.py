"""Deletes the oldest of the acknowledged executions, with their logs."""

import asyncio
import contextlib
import os
import shutil
import time
from collections.abc import Iterator

from gpufleet_rpc import lifecycle
from gpufleet_shim.jobs.records import RecordStore

KEPT_SECONDS = 30 * 24 * 3600
MAX_KEPT = 20_000
MAX_KEPT_BYTES = 4 * 2**30
# A pass looks at every folder, so it waits for a sweep's other endings, and for the shim to be up.
PAUSE_SECONDS = 60.0


class Retention:
    """Makes a pass after each acknowledgement, and when the oldest execution has been kept long enough."""

    def __init__(self, store: RecordStore) -> None:
        self._store = store
        self._is_due = asyncio.Event()
        if store.root.exists():
            self._is_due.set()

    def expect_more(self) -> None:
        self._is_due.set()

    async def keep_pruning(self) -> None:
        wait = None
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._is_due.wait()
            await asyncio.sleep(PAUSE_SECONDS)
            self._is_due.clear()
            with contextlib.suppress(OSError):
                wait = await lifecycle.in_daemon_thread(self._prune)

    def _prune(self) -> float | None:
        """Returns how long it is until another is too old."""
        now, total, wait = time.time(), 0, None
        for count, (end_time, size, name) in enumerate(sorted(self._kept(), reverse=True), 1):
            total += size
            if count > MAX_KEPT or total > MAX_KEPT_BYTES or end_time < now - KEPT_SECONDS:
                if not self._store.reported_path(name).exists():
                    shutil.rmtree(self._store.folder(name), ignore_errors=True)
            else:
                wait = end_time + KEPT_SECONDS - now
        return wait

    def _kept(self) -> Iterator[tuple[float, int, str]]:
        """When each was last written to, its bytes on disk, and its id."""
        # In this order, as an execution has a record before it has a folder.
        names = [path.name for path in self._store.root.iterdir()]
        reported = set(self._store.reported_ids())
        for name in names:
            if name not in reported and not name.startswith("."):
                with contextlib.suppress(OSError), os.scandir(self._store.folder(name)) as entries:
                    files = [entry.stat(follow_symlinks=False) for entry in entries]
                    end_time = max((file.st_mtime for file in files), default=0)
                    yield end_time, sum(file.st_blocks * 512 for file in files), name
