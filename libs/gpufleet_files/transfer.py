"""The receiver's half of an upload, apart from how its messages travel.

The sender opens with the upload's id. The receiver asks for the manifest, then for the blocks that it lacks,
and then says that it is done. It skips what it does not need. Each side knows how many bytes are to come.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from gpufleet_files import manifest
from gpufleet_files.manifest import Manifest
from gpufleet_files.sending import CUT_OFF, batches, cost
from gpufleet_files.sizes import size
from gpufleet_rpc.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
)

SILENCE_SECONDS = 60.0
# A list of files is in memory while its upload lasts, so a user's long ones take turns.
LONG_MANIFEST_BYTES = 2**20


class Storage(Protocol):
    """Keeps uploads by user, who is empty for an admin. Blocks are named by their digests."""

    async def manifest(self, user: str, upload_id: str) -> bytes | None:
        """Only of a whole upload. It counts as a use."""

    async def lacking(self, user: str, digests: Sequence[bytes]) -> set[bytes]:
        """The others count as used."""

    async def room(self, user: str, wanted_bytes: int) -> int:
        """What is left of the user's quota, after dropping what it may if that is less than wanted."""

    async def put(self, user: str, blocks: Mapping[bytes, bytes]) -> None: ...

    async def keep(self, user: str, upload_id: str, manifest: bytes) -> None:
        """The upload is whole from now on."""

    async def get(self, user: str, digests: Sequence[bytes]) -> list[bytes]: ...


class Answer(NamedTuple):
    """The fields of an `UploadAnswer`."""

    wants_manifest: bool = False
    wanted_blocks: bytes = b""
    done: bool = False


class Receiver:
    """Takes uploads into a storage. Nothing is stored unless it has the digest that it claims."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        # What is yet to come of the uploads that are under way, by user.
        self._promised = Counter[str]()
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(2))

    async def receive(
        self, user: str, upload_id: str, manifest_bytes: int, data: AsyncIterator[bytes]
    ) -> AsyncGenerator[Answer, None]:
        manifest.check_id(upload_id)
        if manifest_bytes > manifest.MAX_MANIFEST_BYTES:
            raise InvalidArgumentError("The upload's list of files is larger than the limit.")
        async with self._turns[user] if manifest_bytes > LONG_MANIFEST_BYTES else contextlib.nullcontext():
            if await self._storage.manifest(user, upload_id) is None:
                yield Answer(wants_manifest=True)
                incoming = _Incoming(data)
                sent = await asyncio.to_thread(_parsed, await incoming.read(manifest_bytes), upload_id)
                lacking = await self._storage.lacking(user, list(sent.blocks))
                wanted = [name for name in sent.blocks if name in lacking]
                needed = cost(manifest_bytes) + sum(cost(sent.blocks[name]) for name in wanted)
                async with self._room(user, needed):
                    if wanted:
                        yield Answer(wanted_blocks=bytes(name in lacking for name in sent.blocks))
                    await self._store(user, sent, wanted, incoming)
        yield Answer(done=True)

    async def _store(self, user: str, sent: Manifest, wanted: list[bytes], incoming: "_Incoming") -> None:
        for batch in batches(sent, wanted):
            blocks = {name: await incoming.read(sent.blocks[name]) for name in batch}
            await asyncio.to_thread(_verify, blocks)
            await self._storage.put(user, blocks)
        if await self._storage.lacking(user, list(sent.blocks)):
            raise FailedPreconditionError("Part of the upload expired before it was whole. Try again.")
        await self._storage.keep(user, sent.id, sent.data)

    @contextlib.asynccontextmanager
    async def _room(self, user: str, needed: int) -> AsyncIterator[None]:
        self._promised[user] += needed
        try:
            if await self._storage.room(user, promised := self._promised[user]) < promised:
                raise FailedPreconditionError(
                    f"{size(needed)} more would take your uploads past their quota of "
                    f"{size(manifest.QUOTA_BYTES)}. Send less, or try again when earlier ones are out of use."
                )
            yield
        finally:
            self._promised[user] -= needed


class _Incoming:
    def __init__(self, data: AsyncIterator[bytes]) -> None:
        self._data, self._pending = data, bytearray()

    async def read(self, length: int) -> bytes:
        while len(self._pending) < length:
            try:
                async with asyncio.timeout(SILENCE_SECONDS):
                    self._pending += await anext(self._data)
            except StopAsyncIteration:
                raise FailedPreconditionError(CUT_OFF) from None
            except TimeoutError:
                raise DeadlineExceededError(
                    f"Nothing of the upload came for {SILENCE_SECONDS:g} s, so none of it is used."
                ) from None
        taken = bytes(memoryview(self._pending)[:length])
        del self._pending[:length]
        return taken


def _parsed(listed: bytes, upload_id: str) -> Manifest:
    if (sent := Manifest.parse(listed)).id != upload_id:
        raise InvalidArgumentError("The upload's list of files does not match its id.")
    return sent


def _verify(blocks: Mapping[bytes, bytes]) -> None:
    if any(manifest.digest(block) != name for name, block in blocks.items()):
        raise InvalidArgumentError("A file of the upload does not match its digest, so none of it is used.")
