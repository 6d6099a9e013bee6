"""Follows every shim, each in a task of its own, so that a slow one delays no other."""

import asyncio
import contextvars
import random
from collections.abc import Callable

import tenacity

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_inventory import shims
from gpufleet_inventory.observations import Facts, Observation
from gpufleet_rpc import errors, lifecycle
from gpufleet_rpc.addresses import Address, parse_address

POLL_SECONDS = 10.0
LONGEST_RETRY_SECONDS = 10.0


class Followers:
    def __init__(self, observe: Callable[[str, Observation], None]) -> None:
        self._observe = observe
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def start(self, instance: Instance, delay: float = 0) -> None:
        instance_id = instance.id
        follower = _Follower(parse_address(instance.address), lambda seen: self._observe(instance_id, seen))
        # An empty context, as the follower outlives the request that added it.
        self._tasks[instance_id] = contextvars.Context().run(lifecycle.spawn, follower.run(delay))

    async def stop(self, instance_id: str) -> None:
        await lifecycle.cancel(self._tasks.pop(instance_id))

    async def stop_all(self) -> None:
        await lifecycle.cancel(*self._tasks.values())


class _Follower:
    def __init__(self, address: Address, observe: Callable[[Observation], None]) -> None:
        self._address = address
        self._observe = observe
        self._has_answered = False

    async def run(self, delay: float) -> None:
        await asyncio.sleep(delay)
        while True:
            retrying = tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception_type(errors.GpufleetError),
                wait=tenacity.wait_random_exponential(0.5, min=0.2, max=LONGEST_RETRY_SECONDS),
            )
            await retrying(self._connect)
            await asyncio.sleep(random.uniform(0.1, 0.5))

    async def _connect(self) -> None:
        """Returns when a connection that worked has ended. Only a fresh attempt can show a shim is gone."""
        self._has_answered = False
        try:
            async with shims.connect(self._address) as shim:
                await self._follow(shim)
        except errors.GpufleetError as error:
            if not self._has_answered:
                self._observe(Observation(None, failure=str(error)))
                raise

    async def _follow(self, shim: shims.Shim) -> None:
        """Every round asks for the watch first, so that an upgrade in place is noticed."""
        while True:
            try:
                async for facts in shim.watch():
                    self._report(facts)
            except errors.UnavailableError:
                raise
            except errors.GpufleetError:
                pass
            self._report(await shim.poll())
            await asyncio.sleep(POLL_SECONDS * random.uniform(0.5, 1))

    def _report(self, facts: Facts) -> None:
        self._has_answered = True
        self._observe(Observation(facts))
