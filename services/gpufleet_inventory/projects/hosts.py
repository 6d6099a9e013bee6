"""Asking a host's shim about a project."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import tenacity
from google.protobuf.message import Message

from gpufleet.common.v1.container_pb2 import Container
from gpufleet.common.v1.project_pb2 import Progress
from gpufleet.common.v1.usage_pb2 import Usage
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.shim.v1 import workload_service_pb2 as workloads
from gpufleet_inventory.drivers import images
from gpufleet_inventory.hosts.dialing import Dialer, Route
from gpufleet_inventory.projects.turns import Tell
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_rpc import errors

ATTEMPTS = 3
PAUSE_SECONDS = 1.0
_CATCH_UP_SECONDS = 3.0
_LOOK_AGAIN_SECONDS = 0.25
_OPEN_OUTCOMES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED")


def is_in_doubt(error: BaseException) -> bool:
    """The shim may have done what it was asked, or still be at it."""
    return isinstance(error, errors.GpufleetError) and error.code in _OPEN_OUTCOMES


class Hosts:
    def __init__(self, cache: InstanceCache, dialer: Dialer) -> None:
        self._cache = cache
        self._dialer = dialer

    async def stream(self, host: Instance, request: Message) -> AsyncGenerator[Any, None]:
        """The replies of the method that takes this request. An error names the host."""
        method = request.DESCRIPTOR.name.removesuffix("Request")
        try:
            async with self._dialer.connect(Route.to(host)) as shim:
                async for reply in shim.stream(method, request, getattr(workloads, f"{method}Response")):
                    yield reply
        except errors.GpufleetError as error:
            raise errors.from_code(error.code, f"On {host.name}: {error}") from None

    async def progress(self, host: Instance, request: Message) -> AsyncGenerator[Progress, None]:
        async with contextlib.aclosing(self.stream(host, request)) as replies:
            async for reply in replies:
                progress: Progress = reply.progress
                if progress.HasField("step"):
                    progress.step.container.instance = host.name
                elif progress.HasField("pull"):
                    progress.pull.instance = host.name
                yield progress

    async def insist(self, host: Instance, request: Message, tell: Tell) -> None:
        """For a request that is safe to repeat. Without an answer it asks the same shim again."""
        async for attempt in tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(is_in_doubt),
            wait=tenacity.wait_fixed(PAUSE_SECONDS),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            before_sleep=lambda _: tell(Progress(note=f"{host.name} did not answer. Asking it again.")),
            reraise=True,
        ):
            with attempt:
                async for progress in self.progress(host, request):
                    tell(progress)

    async def image_requirements(
        self, host: Instance, request: workloads.GetImageRequirementsRequest
    ) -> workloads.GetImageRequirementsResponse:
        return await images.ask(self._dialer, host, request)

    async def catch_up(self, host: Instance, project: str) -> bool:
        """Waits until the cache has the project as the shim has it. False if it never did."""
        with contextlib.suppress(errors.GpufleetError, TimeoutError):
            async with asyncio.timeout(_CATCH_UP_SECONDS), self._dialer.connect(Route.to(host)) as shim:
                # A container may change again before the cache has shown the state that was polled.
                while not await self._comes_to_show(host, project, (await shim.poll()).usage or Usage()):
                    pass
                return True
        return False

    async def _comes_to_show(self, host: Instance, project: str, usage: Usage) -> bool:
        expected = _part_of(project, usage)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_AGAIN_SECONDS):
                await self._cache.until(host.id, lambda seen: _part_of(project, seen.usage) == expected)
            return True
        return False


def _part_of(project: str, usage: Usage) -> tuple[list[Container], list[str]]:
    held = [use.accelerator_id for use in usage.accelerators for by in use.holders if by.name == project]
    return [each for each in usage.containers if each.project == project], held
