"""Finds a shim that can read an image's requirements."""

import asyncio
import contextlib
from typing import NamedTuple

from gpufleet.inventory.v1.driver_service_pb2 import CheckImageRequest
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.shim.v1.workload_service_pb2 import GetImageRequirementsRequest
from gpufleet_docker import images
from gpufleet_inventory.hosts import capabilities
from gpufleet_inventory.hosts.dialing import Dialer, Route
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_rpc import errors

SEARCH_SECONDS = 30.0
_AT_ONCE = 32
_MOST_PULLS = 3


class Reading(NamedTuple):
    """An image's requirements, and the instance that read them."""

    instance: str
    requirements: list[str]


class ImageSearch:
    """Asks shims for one image's requirements, the likeliest to have the image first."""

    def __init__(self, cache: InstanceCache, dialer: Dialer, request: CheckImageRequest) -> None:
        if not images.is_valid(request.image):
            raise errors.InvalidArgumentError(
                f"{errors.quoted(request.image)} is no image name. Write one like ubuntu:24.04."
            )
        self._dialer = dialer
        self._request = request
        self._hosts = sorted(
            (host for host in cache if not capabilities.why_not(host, capabilities.IMAGE_REQUIREMENTS)),
            key=self._unlikeliness,
        )
        self._lacking: list[Instance] = []
        self._failure = ""

    async def read(self) -> Reading:
        if reading := await self._find():
            return reading
        image, unasked = self._request.image, len(self._hosts) - len(self._lacking)
        if not self._lacking:
            why = self._failure or "That takes an online shim of this release, joined or added by its socket."
            raise errors.FailedPreconditionError(f"No host can be asked about the image {image}. {why}")
        if not self._request.pull:
            silent = f", though {unasked} could not tell" if unasked else ""
            raise errors.NotFoundError(f"No host has the image {image}{silent}. With --pull, one pulls it.")
        for host in sorted(self._lacking, key=self._unlikeliness)[:_MOST_PULLS]:
            if reading := await self._ask(host, pull=True):
                return reading
        raise errors.FailedPreconditionError(self._failure)

    async def _find(self) -> Reading | None:
        waiting = iter(self._hosts)

        async def work() -> Reading | None:
            for host in waiting:
                if reading := await self._ask(host, pull=False):
                    return reading
            return None

        workers = [asyncio.create_task(work()) for _ in range(_AT_ONCE)]
        try:
            with contextlib.suppress(TimeoutError):
                for done in asyncio.as_completed(workers, timeout=SEARCH_SECONDS):
                    if reading := await done:
                        return reading
            return None
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)

    async def _ask(self, host: Instance, *, pull: bool) -> Reading | None:
        request = GetImageRequirementsRequest(
            image=self._request.image, pull=pull, credentials=self._request.credentials if pull else ()
        )
        try:
            async with self._dialer.connect(Route.to(host)) as shim:
                reply = await shim.image_requirements(request)
        except errors.GpufleetError as error:
            if isinstance(error, errors.NotFoundError) and not pull:
                self._lacking.append(host)
            else:
                self._failure = f"On {host.name}: {error}"
            return None
        return Reading(host.name, list(reply.requirements))

    def _unlikeliness(self, host: Instance) -> tuple[bool, bool, bool, str]:
        runs_it = any(container.image == self._request.image for container in host.usage.containers)
        is_of_fleet = self._request.fleet in ("", host.fleet)
        return not runs_it, not is_of_fleet, host.gpu_driver.vendor != "nvidia", host.name
