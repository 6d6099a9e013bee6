"""Keeps uploads by user, waits for those that are missing, and lays them out as files."""

import asyncio
import contextlib
import functools
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from gpufleet.common.v1.project_pb2 import Progress, WantedUpload
from gpufleet.common.v1.upload_pb2 import Upload
from gpufleet_files import transfer, writing
from gpufleet_files.manifest import Entry, Manifest
from gpufleet_rpc import lifecycle, logs
from gpufleet_rpc.errors import FailedPreconditionError, GpufleetError, printable
from gpufleet_rpc.progress import ProgressStream
from gpufleet_shim.uploads import disk
from gpufleet_shim.uploads.disk import UserUploads

# After an upload has failed, another caller may be about to send the same.
_AFTER_FAILURE_SECONDS = 2.0
_POLL_SECONDS = 0.5

_Result = TypeVar("_Result")

log = logs.logger("shim")


def wanted(upload: Upload) -> Progress:
    return Progress(wanted_upload=WantedUpload(upload=upload))


def folder_name(user: str) -> str:
    return f"user-{quote(user, safe='')}" if user else "admin"


async def on_disk(work: Callable[[], _Result]) -> _Result:
    """Runs it to its end in a thread, with a failure of the disk in plain words."""
    try:
        return await lifecycle.uninterrupted(asyncio.to_thread(work))
    except OSError as error:
        raise FailedPreconditionError(f"The shim cannot store the files: {error.strerror}.") from None


class UploadStore:
    """The uploads of this host. A user is a name, which is empty for an admin."""

    def __init__(self, folder: Path) -> None:
        self._storage = _Storage(folder)
        self._receiver = transfer.Receiver(self._storage)
        # How many uploads each user is sending now.
        self._arriving = Counter[str]()
        # Until when each caller of `wait_for` waits, with the user and the upload's id.
        self._deadlines: dict[tuple[str, str, object], float] = {}
        self._ended = lifecycle.Signal()

    async def receive(
        self, user: str, upload_id: str, manifest_bytes: int, data: AsyncIterator[bytes]
    ) -> AsyncGenerator[transfer.Answer, None]:
        self._arriving[user] += 1
        try:
            answers = self._receiver.receive(user, upload_id, manifest_bytes, data)
            async with contextlib.aclosing(answers):
                async for answer in answers:
                    yield answer
        finally:
            self._arriving[user] -= 1
            for key in self._deadlines:
                if key[0] == user:
                    seconds = _AFTER_FAILURE_SECONDS if key[1] == upload_id else transfer.SILENCE_SECONDS
                    self._deadlines[key] = time.monotonic() + seconds
            self._ended.notify()

    async def has(self, user: str, upload: Upload) -> bool:
        """One that it has then stays for at least an hour."""
        return bool(upload.id) and await self._storage.manifest(user, upload.id) is not None

    async def wait_for(
        self, user: str, uploads: Iterable[Upload], progress: ProgressStream[Progress]
    ) -> None:
        """Asks the caller for those that it lacks, one after another."""
        for upload in (uploads := list(uploads)):
            check_sendable(upload)
        for upload in uploads:
            if not await self.has(user, upload):
                progress.send(wanted(upload))
                await self._wait(user, upload, progress)

    async def manifest(self, user: str, upload: Upload) -> Manifest:
        check_sendable(upload)
        if (data := await self._storage.manifest(user, upload.id)) is None:
            raise FailedPreconditionError("This host no longer has the files that were sent. Try again.")
        return await asyncio.to_thread(Manifest.parse, data)

    def contents(self, user: str, entry: Entry) -> Iterator[bytes]:
        """A file's content, in parts of up to 1 MiB. It blocks."""
        kept = self._storage.of(user)
        return (kept.block(name) for name, _ in entry.blocks())

    async def lay_out(
        self,
        user: str,
        upload: Upload,
        path: Path,
        owner: writing.Owner | None = None,
        *,
        links_may_leave: bool = False,
    ) -> None:
        """Makes `path` the file or the folder, whole or not at all. Only the shim may write to its parent."""
        manifest = await self.manifest(user, upload)
        if not links_may_leave:
            await asyncio.to_thread(manifest.check_links)
        await on_disk(lambda: writing.lay_out(manifest, path, functools.partial(self.contents, user), owner))

    async def keep_expiring(self) -> None:
        while True:
            try:
                await self._storage.expire()
            except GpufleetError as error:
                log.warning("cannot drop old uploads", reason=str(error))
            await asyncio.sleep(disk.IN_USE_SECONDS)

    async def _wait(self, user: str, upload: Upload, progress: ProgressStream[Progress]) -> None:
        key = user, upload.id, object()
        self._deadlines[key] = time.monotonic() + transfer.SILENCE_SECONDS
        try:
            while True:
                is_late = not self._arriving[user] and time.monotonic() > self._deadlines[key]
                deadline = self._deadlines[key]
                if await self.has(user, upload):
                    return
                if is_late or not progress.is_heard:
                    raise FailedPreconditionError(
                        "The files that this host needs did not arrive, so nothing was changed."
                    )
                with contextlib.suppress(TimeoutError):
                    if deadline == self._deadlines[key]:
                        await asyncio.wait_for(self._ended.wait(), _POLL_SECONDS)
        finally:
            del self._deadlines[key]


def check_sendable(upload: Upload) -> None:
    if upload.refusal or not upload.id:
        raise FailedPreconditionError(printable(upload.refusal) or "The request names no files to send.")


class _Storage:
    """A `transfer.Storage`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # By folder, so that nothing is dropped between being found and being marked as used.
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)

    def of(self, user: str) -> UserUploads:
        return UserUploads(self._folder / folder_name(user))

    async def expire(self) -> None:
        for folder in await on_disk(lambda: list(self._folder.glob("*"))):
            async with self._locks[folder.name]:
                await on_disk(functools.partial(UserUploads(folder).drop, disk.KEPT_SECONDS))

    async def manifest(self, user: str, upload_id: str) -> bytes | None:
        return await self._locked(user, lambda kept: kept.manifest(upload_id))

    async def lacking(self, user: str, digests: Sequence[bytes]) -> set[bytes]:
        return await self._locked(user, lambda kept: kept.lacking(digests))

    async def room(self, user: str, wanted_bytes: int) -> int:
        return await self._locked(user, lambda kept: kept.room(wanted_bytes))

    async def put(self, user: str, blocks: Mapping[bytes, bytes]) -> None:
        await on_disk(lambda: self.of(user).put(blocks))

    async def keep(self, user: str, upload_id: str, manifest: bytes) -> None:
        await self._locked(user, lambda kept: kept.keep(upload_id, manifest))

    async def get(self, user: str, digests: Sequence[bytes]) -> list[bytes]:
        return await on_disk(lambda: list(map(self.of(user).block, digests)))

    async def _locked(self, user: str, work: Callable[[UserUploads], _Result]) -> _Result:
        async with self._locks[folder_name(user)]:
            return await on_disk(lambda: work(self.of(user)))
