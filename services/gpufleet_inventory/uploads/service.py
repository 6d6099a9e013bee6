"""Serves `UploadService`."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from gpufleet.common.v1.upload_transfer_pb2 import UploadAnswer, UploadPiece
from gpufleet.inventory.v1.upload_service_pb2 import SendUploadRequest, SendUploadResponse
from gpufleet_files.transfer import Receiver, Storage
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.hosts import capabilities
from gpufleet_inventory.hosts.dialing import Dialer, Route
from gpufleet_inventory.scheduling.shim_calls import naming
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_inventory.uploads import sending
from gpufleet_rpc import streams
from gpufleet_rpc.errors import FailedPreconditionError


class UploadService:
    """Passes an upload on to the host that wants it, or keeps it for jobs."""

    def __init__(self, cache: InstanceCache, dialer: Dialer, storage: Storage) -> None:
        self._cache, self._dialer, self._receiver = cache, dialer, Receiver(storage)

    async def SendUpload(
        self, requests: AsyncIterator[SendUploadRequest], principal: Principal
    ) -> AsyncIterator[SendUploadResponse]:
        first = await streams.first(requests)
        data = (request.piece.data async for request in requests)
        if first.instance:
            answers = self._relay(first.instance, first.piece, data, principal)
        else:
            answers = self._keep(first.piece, data, principal)
        async with contextlib.aclosing(answers):
            async for answer in answers:
                yield SendUploadResponse(answer=answer)

    async def _keep(
        self, opening: UploadPiece, data: AsyncIterator[bytes], principal: Principal
    ) -> AsyncGenerator[UploadAnswer, None]:
        answers = self._receiver.receive(principal.user_name, opening.upload_id, opening.manifest_bytes, data)
        async with contextlib.aclosing(answers):
            async for answer in answers:
                yield UploadAnswer(**answer._asdict())

    async def _relay(
        self, instance: str, opening: UploadPiece, data: AsyncIterator[bytes], principal: Principal
    ) -> AsyncGenerator[UploadAnswer, None]:
        host = self._cache.find(instance)
        capabilities.require(host, capabilities.UPLOADS, principal.user_name)
        # Files go only where work may.
        if refusal := capabilities.why_not(host, capabilities.ALLOCATE):
            raise FailedPreconditionError(refusal)
        with naming(host):
            async with (
                self._dialer.connect(Route.to(host)) as shim,
                contextlib.aclosing(sending.converse(shim, opening, data, principal.requester)) as answers,
            ):
                async for answer in answers:
                    yield answer
