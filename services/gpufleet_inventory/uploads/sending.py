"""Sends an upload to a shim."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from gpufleet.common.v1.upload_transfer_pb2 import UploadAnswer, UploadPiece
from gpufleet.common.v1.user_pb2 import Requester
from gpufleet.shim.v1.upload_service_pb2 import SendUploadRequest
from gpufleet.shim.v1.upload_service_pb2_grpc import UploadServiceStub
from gpufleet_files import sending
from gpufleet_files.manifest import Manifest
from gpufleet_files.transfer import Storage
from gpufleet_inventory.hosts.shim_client import ShimClient
from gpufleet_rpc.errors import NotFoundError, UnavailableError


async def converse(
    shim: ShimClient, opening: UploadPiece, data: AsyncIterator[bytes], requester: Requester | None
) -> AsyncGenerator[UploadAnswer, None]:
    """The shim's answers, up to the one that says that the upload is whole."""

    async def requests() -> AsyncIterator[SendUploadRequest]:
        yield SendUploadRequest(piece=opening, requester=requester)
        async for piece in data:
            yield SendUploadRequest(piece=UploadPiece(data=piece))

    replies = shim.converse(shim.stub(UploadServiceStub).SendUpload, requests())
    async with contextlib.aclosing(replies):
        async for reply in replies:
            yield reply.answer
            if reply.answer.done:
                return
    raise UnavailableError(sending.CUT_OFF)


async def send_kept(
    storage: Storage, user: str, upload_id: str, shim: ShimClient, requester: Requester | None
) -> None:
    """Sends what the shim lacks of an upload that the inventory keeps."""
    if (listed := await storage.manifest(user, upload_id)) is None:
        raise NotFoundError("The inventory no longer has the files that were sent.")
    asked = asyncio.Queue[UploadAnswer]()

    async def data() -> AsyncIterator[bytes]:
        while not (answer := await asked.get()).done:
            if answer.wants_manifest:
                for piece in sending.pieces([listed]):
                    yield piece
                continue
            manifest = await asyncio.to_thread(Manifest.parse, listed)
            for batch in sending.batches(manifest, sending.wanted_of(manifest, answer.wanted_blocks)):
                for piece in sending.pieces(await storage.get(user, batch)):
                    yield piece

    opening = UploadPiece(upload_id=upload_id, manifest_bytes=len(listed))
    async with contextlib.aclosing(converse(shim, opening, data(), requester)) as answers:
        async for answer in answers:
            asked.put_nowait(answer)
