"""Stores one user's uploads as files: a manifest for each, and the blocks that they share.

A file's time of change is when it was last used. Nothing is synced, as a block is verified whenever it is
read, and its sender still has it.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gpufleet_files import manifest
from gpufleet_files.manifest import Manifest
from gpufleet_files.sending import cost
from gpufleet_files.sizes import size
from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError

KEPT_SECONDS = 7 * 24 * 3600
# What was used this lately stays, even if its room is needed.
IN_USE_SECONDS = 3600
# Uploads leave this much of the disk to the shim's own records.
SPARE_BYTES = 2**26


class UserUploads:
    """All of its methods block."""

    def __init__(self, folder: Path) -> None:
        self._manifests, self._blocks = folder / "manifests", folder / "blocks"

    def manifest(self, upload_id: str) -> bytes | None:
        manifest.check_id(upload_id)
        with contextlib.suppress(FileNotFoundError):
            os.utime(path := self._manifests / upload_id)
            if manifest.digest(data := path.read_bytes()).hex() == upload_id:
                return data
        return None

    def lacking(self, digests: Sequence[bytes]) -> set[bytes]:
        lacking = set()
        for name in digests:
            try:
                os.utime(f"{self._blocks}/{name.hex()}")
            except FileNotFoundError:
                lacking.add(name)
        return lacking

    def room(self, wanted_bytes: int) -> int:
        for folder in (self._blocks.parent.parent, self._manifests, self._blocks):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if (lack := wanted_bytes - min(self._left(), self._free())) > 0:
            self.drop(IN_USE_SECONDS, lack)
        if wanted_bytes > self._free():
            raise FailedPreconditionError(
                f"The disk is too full for an upload of {size(wanted_bytes)}: {self._blocks.parents[1]} has "
                f"{size(self._free())} to spare. Make room there."
            )
        return self._left()

    def put(self, blocks: Mapping[bytes, bytes]) -> None:
        try:
            for name, block in blocks.items():
                _write(self._blocks / name.hex(), block)
        except OSError:
            # On a full disk, what came so far would keep the last of the room.
            self._drop_blocks(0)
            raise

    def keep(self, upload_id: str, data: bytes) -> None:
        _write(self._manifests / upload_id, data)

    def block(self, name: bytes) -> bytes:
        path = self._blocks / name.hex()
        with contextlib.suppress(FileNotFoundError):
            if manifest.digest(block := path.read_bytes()) == name:
                return block
        # Any upload may hold it. When they are sent again, only their manifests and this block travel.
        for damaged in (path, *self._manifests.iterdir()):
            damaged.unlink(missing_ok=True)
        raise FailedPreconditionError("A file that was sent earlier is damaged on this host. Try again.")

    def drop(self, unused_seconds: float, wanted_bytes: float = float("inf")) -> None:
        """Drops uploads that were not used for so long, oldest first, until it has gained that much."""
        goal = self._left() + wanted_bytes
        old = sorted((found.stat().st_mtime, found.path) for found in _files(self._manifests, unused_seconds))
        self._drop_blocks(IN_USE_SECONDS)
        while old and self._left() < goal:
            # Each round reads all manifests, so it takes half of what is left.
            for _, path in (gone := old[: (len(old) + 1) // 2]):
                Path(path).unlink(missing_ok=True)
            del old[: len(gone)]
            self._drop_blocks(IN_USE_SECONDS)

    def _drop_blocks(self, unused_seconds: float) -> None:
        unused = {found.name for found in _files(self._blocks, unused_seconds)}
        # The newest uploads hold most blocks, so the older ones mostly need not be read.
        for found in sorted(_files(self._manifests), key=lambda found: -found.stat().st_mtime):
            with contextlib.suppress(FileNotFoundError, InvalidArgumentError):
                if unused:
                    unused -= {name.hex() for name in Manifest.of_own(Path(found).read_bytes()).blocks}
        for name in unused:
            (self._blocks / name).unlink(missing_ok=True)

    def _left(self) -> int:
        kept = (found for folder in (self._manifests, self._blocks) for found in _files(folder))
        return manifest.QUOTA_BYTES - sum(cost(found.stat().st_size) for found in kept)

    def _free(self) -> int:
        return max(shutil.disk_usage(self._blocks).free - SPARE_BYTES, 0)


def _files(folder: Path, unused_seconds: float = 0) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as listed:
        for found in listed:
            with contextlib.suppress(FileNotFoundError):
                if max(time.time() - found.stat().st_mtime, 0) >= unused_seconds:
                    yield found


def _write(path: Path, data: bytes) -> None:
    draft = path.with_name(f"{os.urandom(8).hex()}.partial")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
