"""Serves `CopyService`."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncIterator

from gpufleet.common.v1.user_pb2 import Requester
from gpufleet.shim.v1 import copy_service_pb2 as api
from gpufleet_rpc import bulk, streams
from gpufleet_shim.access.copying import Copier
from gpufleet_shim.access.targets import Targets
from gpufleet_shim.jobs.service import ExecutionService
from gpufleet_shim.projects.service import ProjectService

# Of one user. Each has a process, and further ones wait.
MAX_COPIES = 32


class CopyService:
    """Reads and writes the files of the requester's work."""

    def __init__(self, targets: Targets, executions: ExecutionService, projects: ProjectService) -> None:
        self._targets, self._copier = targets, Copier(executions, projects.host)
        self._slots = weakref.WeakValueDictionary[str, asyncio.Semaphore]()

    async def ReadArchive(self, request: api.ReadArchiveRequest) -> AsyncIterator[bytes]:
        async with self._slot_of(request.requester):
            work = await self._targets.find(request.target, request.requester)
            async with contextlib.aclosing(
                self._copier.read(work, request.path, request.follow_link)
            ) as chunks:
                async for chunk in chunks:
                    yield bulk.Data.of(chunk).SerializeToString()

    @bulk.takes_data
    async def WriteArchive(
        self, requests: AsyncIterator[api.WriteArchiveRequest]
    ) -> AsyncIterator[api.WriteArchiveResponse]:
        first = await streams.first(requests)
        name, chunks = os.fsdecode(first.name), (request.data async for request in requests)
        async with self._slot_of(first.requester):
            work = await self._targets.find(first.target, first.requester)
            skipped = await self._copier.write(work, first.path, name, first.skip_unsafe, chunks)
        yield api.WriteArchiveResponse(skipped=skipped)

    def _slot_of(self, requester: Requester) -> asyncio.Semaphore:
        return self._slots.setdefault(requester.user.name, asyncio.Semaphore(MAX_COPIES))
