"""Serves `CopyService`."""

import contextlib
import functools
import os
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from gpufleet.shim.v1 import copy_service_pb2 as api
from gpufleet_rpc import bulk, streams
from gpufleet_shim.access.targets import Targets
from gpufleet_shim.jobs.service import ExecutionService
from gpufleet_shim.projects.service import ProjectService

if TYPE_CHECKING:
    from gpufleet_shim.access.copying import Copier


class CopyService:
    """Reads and writes the files of the requester's work."""

    def __init__(self, targets: Targets, executions: ExecutionService, projects: ProjectService) -> None:
        self._targets, self._executions, self._projects = targets, executions, projects

    async def ReadArchive(self, request: api.ReadArchiveRequest) -> AsyncIterator[bytes]:
        work = await self._targets.find(request.target, request.requester)
        async with contextlib.aclosing(self._copier.read(work, request.path, request.follow_link)) as chunks:
            async for chunk in chunks:
                yield bulk.Data.of(chunk).SerializeToString()

    @bulk.takes_data
    async def WriteArchive(
        self, requests: AsyncIterator[api.WriteArchiveRequest]
    ) -> AsyncIterator[api.WriteArchiveResponse]:
        first = await streams.first(requests)
        work = await self._targets.find(first.target, first.requester)
        chunks = (request.data async for request in requests)
        skipped = await self._copier.write(
            work, first.path, os.fsdecode(first.name), first.skip_unsafe, chunks
        )
        yield api.WriteArchiveResponse(skipped=skipped)

    @functools.cached_property
    def _copier(self) -> "Copier":
        from gpufleet_shim.access.copying import Copier

        return Copier(self._executions, self._projects.host)
