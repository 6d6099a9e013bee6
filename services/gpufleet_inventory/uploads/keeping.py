"""Keeps the uploads of queued jobs in the database, encrypted, so that every replica and backup has them."""

import asyncio
import contextlib
import functools
import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from sqlmodel import Session

from gpufleet_files import manifest as manifests
from gpufleet_inventory.auth.sealing import Sealer
from gpufleet_inventory.store import upload_rows
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_rpc import errors

# How long an upload that no job needs is kept after its last use, so that the next one sends only changes.
UNUSED_SECONDS = 3600
# The same, once its user or the disk has no room. It lets a client get from its upload to its submit.
LEAST_UNUSED_SECONDS = 60
# A manifest is kept as blocks of this size.
_PART_BYTES = 2**20
_DIGEST_BYTES = 32
# What one transaction takes on.
_MOST_NAMES, _MOST_DELETED_BYTES = 2000, 16 * 2**20
_NO_DISK = "The disk of the inventory's database is too full for these files. Tell an admin, or send fewer."

_Result = TypeVar("_Result")


class KeptUploads:
    """Implements `gpufleet_files.transfer.Storage`, which says what its methods do."""

    def __init__(self, store: StateStore, sealer: Sealer) -> None:
        self._store, self._sealer = store, sealer

    async def manifest(self, user: str, upload_id: str) -> bytes | None:
        sealed = await self._run(lambda session: upload_rows.use(session, user, upload_id, _now()))
        # One that cannot be decrypted is then sent again, which replaces it.
        with contextlib.suppress(errors.NotFoundError):
            return await self._joined(user, self._parts(user, upload_id, sealed)) if sealed else None
        return None

    async def lacking(self, user: str, digests: Sequence[bytes]) -> set[bytes]:
        lacking = set[bytes]()
        for start in range(0, len(digests), _MOST_NAMES):
            named = {self._name(user, digest): digest for digest in digests[start : start + _MOST_NAMES]}
            found = await self._run(functools.partial(upload_rows.use_blocks, names=list(named), now=_now()))
            lacking.update(digest for name, digest in named.items() if name not in found)
        return lacking

    async def room(self, user: str, wanted_bytes: int) -> int:
        own, on_disk = await self._room(user)
        if wanted_bytes > min(own, on_disk):
            await self.sweep(None if wanted_bytes > on_disk else user, LEAST_UNUSED_SECONDS)
            own, on_disk = await self._room(user)
        if on_disk < wanted_bytes <= own:
            raise errors.ResourceExhaustedError(_NO_DISK)
        return own

    async def put(self, user: str, blocks: Mapping[bytes, bytes]) -> None:
        named = {self._name(user, digest): data for digest, data in blocks.items()}
        added_bytes = sum(map(len, named.values()))

        def add(session: Session) -> None:
            if (room := upload_rows.disk_room(session)) is not None and room < added_bytes:
                raise errors.ResourceExhaustedError(_NO_DISK)
            sealed = {name: self._sealer.seal(data, name.hex()) for name, data in named.items()}
            upload_rows.add_blocks(session, user, sealed, _now())

        if named:
            await self._run(add)

    async def keep(self, user: str, upload_id: str, manifest: bytes) -> None:
        parts = []
        for start in range(0, len(manifest), _PART_BYTES):
            part = manifest[start : start + _PART_BYTES]
            parts.append(hashlib.sha256(part).digest())
            await self.put(user, {parts[-1]: part})
        # Some may have been there since long ago.
        await self.lacking(user, parts)
        sealed = self._sealer.seal(b"".join(parts), f"{user}\t{upload_id}")
        await self._run(lambda session: upload_rows.add(session, user, upload_id, sealed, _now()))

    async def get(self, user: str, digests: Sequence[bytes]) -> list[bytes]:
        names = [self._name(user, digest) for digest in digests]
        found = await self._run(lambda session: upload_rows.blocks(session, names))
        return [self._open(found.get(name, b""), name.hex()) for name in names]

    async def sweep(self, only_user: str | None = None, unused_seconds: float | None = None) -> None:
        """Deletes what no job that waits or runs names, and that nobody has used of late."""
        before = int(time.time() - (UNUSED_SECONDS if unused_seconds is None else unused_seconds))
        for user in await self._run(upload_rows.users) if only_user is None else [only_user]:
            await self._sweep(user, before)

    async def _sweep(self, user: str, before: int) -> None:
        await self._store.catch_up()
        submissions = (active.submission for active in self._store.jobs.by_number.values())
        needed = {upload_id for one in submissions if one.user == user for upload_id in one.upload_ids}
        await self._run(lambda session: upload_rows.delete_unused(session, user, before, needed))
        unused = await self._run(lambda session: upload_rows.unused_blocks(session, user, before))
        uploads = await self._run(lambda session: upload_rows.uploads(session, user)) if unused else {}
        for upload_id, sealed in uploads.items():
            try:
                parts = self._parts(user, upload_id, sealed)
                digests = [*parts, *await _blocks_of(await self._joined(user, parts))]
            except errors.NotFoundError:
                continue
            for name in await asyncio.to_thread(list, map(functools.partial(self._name, user), digests)):
                unused.pop(name, None)
        for names in _in_batches(unused.items()):
            await self._run(functools.partial(upload_rows.delete_unused_blocks, names=names, before=before))

    async def _room(self, user: str) -> tuple[int, int]:
        """What is left of the user's quota, and of the disk."""
        kept_bytes, on_disk = await self._run(
            lambda session: (upload_rows.kept_bytes(session, user), upload_rows.disk_room(session))
        )
        return manifests.QUOTA_BYTES - kept_bytes, manifests.QUOTA_BYTES if on_disk is None else on_disk

    async def _joined(self, user: str, parts: Sequence[bytes]) -> bytes:
        return b"".join([(await self.get(user, [part]))[0] for part in parts])

    def _parts(self, user: str, upload_id: str, sealed: bytes) -> list[bytes]:
        digests = self._open(sealed, f"{user}\t{upload_id}")
        return [digests[start : start + _DIGEST_BYTES] for start in range(0, len(digests), _DIGEST_BYTES)]

    def _name(self, user: str, digest: bytes) -> bytes:
        """Lets nobody who reads the database test a guess at a file."""
        return self._sealer.digest(digest + user.encode())

    def _open(self, sealed: bytes, label: str) -> bytes:
        try:
            return self._sealer.open(sealed, label)
        except errors.FailedPreconditionError:
            raise errors.NotFoundError(
                "The inventory's copy of its files is gone, or cannot be decrypted. Submit it again."
            ) from None

    async def _run(self, work: Callable[[Session], _Result]) -> _Result:
        try:
            return await self._store.run_aside(work)
        except errors.UnavailableError as error:
            if "disk is full" in str(error) or "No space left" in str(error):
                raise errors.ResourceExhaustedError(_NO_DISK) from None
            raise


def claim(session: Session, user: str, upload_ids: Iterable[str]) -> None:
    """Keeps a new job's uploads from a sweep that has not heard of the job. Raises if one is unknown."""
    for upload_id in upload_ids:
        manifests.check_id(upload_id)
        if not upload_rows.use(session, user, upload_id, _now()):
            raise errors.FailedPreconditionError(
                f"The inventory has no upload {errors.quoted(upload_id)} of yours. Send the files, and "
                "submit the job within an hour."
            )


def _now() -> int:
    return int(time.time())


async def _blocks_of(manifest: bytes) -> list[bytes]:
    return list((await asyncio.to_thread(manifests.Manifest.parse, manifest)).blocks)


def _in_batches(sizes: Iterable[tuple[bytes, int]]) -> Iterator[list[bytes]]:
    batch, total = list[bytes](), 0
    for name, block_bytes in sizes:
        batch.append(name)
        total += block_bytes
        if len(batch) >= _MOST_NAMES or total >= _MOST_DELETED_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
