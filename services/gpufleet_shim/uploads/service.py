"""Serves `UploadService`."""

import contextlib
from collections.abc import AsyncIterator

from gpufleet.common.v1.upload_transfer_pb2 import UploadAnswer
from gpufleet.shim.v1.upload_service_pb2 import SendUploadRequest, SendUploadResponse
from gpufleet_rpc import streams
from gpufleet_shim.uploads.store import UploadStore


class UploadService:
    """Takes uploads into the store."""

    def __init__(self, store: UploadStore) -> None:
        self._store = store

    async def SendUpload(
        self, requests: AsyncIterator[SendUploadRequest]
    ) -> AsyncIterator[SendUploadResponse]:
        first = await streams.first(requests)
        data = (request.piece.data async for request in requests)
        user, piece = first.requester.user.name, first.piece
        answers = self._store.receive(user, piece.upload_id, piece.manifest_bytes, data)
        async with contextlib.aclosing(answers):
            async for answer in answers:
                yield SendUploadResponse(answer=UploadAnswer(**answer._asdict()))
