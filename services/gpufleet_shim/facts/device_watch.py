"""Notices when another program opens or closes an accelerator's device node."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from asyncinotify import Inotify, Mask

from gpufleet_accelerators.files import Files

# The kernel counts a module's open files. Events cannot be counted, as inotify merges equal ones.
_OPEN_COUNTS = ("sys/module/nvidia/refcnt", "sys/module/nvidia_uvm/refcnt")


class DeviceWatch:
    """Calls back when a device node is opened or closed."""

    def __init__(self, root: Path, on_activity: Callable[[], None]) -> None:
        self._root = root
        self._on_activity = on_activity
        self._inotify: Inotify | None = None
        self._probes = 0
        self._is_left_open: dict[Path, bool] = {}
        self._open_counts: list[int | None] = []

    def watch(self, nodes: Iterable[str]) -> None:
        """Where inotify is used up or a node cannot be watched, nothing is noticed."""
        for node in nodes:
            with contextlib.suppress(OSError):
                if self._inotify is None:
                    self._inotify = Inotify(sync_timeout=0)
                    asyncio.get_running_loop().add_reader(self._inotify.fd, self._drain)
                self._inotify.add_watch(node, Mask.OPEN | Mask.CLOSE)

    def close(self) -> None:
        if self._inotify:
            asyncio.get_running_loop().remove_reader(self._inotify.fd)
            self._inotify.close()
            self._inotify = None

    def has_other_openers(self) -> bool:
        """Whether the kernel says that the last probe's view is out of date. False if it does not say."""
        return self._inotify is not None and self._count() != self._open_counts

    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        """A vendor's tool opens the nodes too, and must not wake the shim that ran it."""
        self._drain()
        self._probes += 1
        self._open_counts = self._count()
        try:
            yield
        finally:
            self._drain()
            self._probes -= 1
            if any(self._is_left_open.values()) or self.has_other_openers():
                self._on_activity()
            self._is_left_open.clear()

    def _drain(self) -> None:
        for event in self._inotify or ():
            if not self._probes:
                self._on_activity()
            elif event.path:
                self._is_left_open[event.path] = Mask.OPEN in event.mask

    def _count(self) -> list[int | None]:
        return list(map(Files(self._root).read_int, _OPEN_COUNTS))
