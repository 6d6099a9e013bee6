"""Ends holds when their time is up."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping

from gpufleet_offers import lifetimes
from gpufleet_rpc import lifecycle, logs
from gpufleet_rpc.errors import GpufleetError
from gpufleet_shim.devices.checkpoint import Hold

# How long a container has to end, once its user's longest hold is over.
GRACE_SECONDS = lifetimes.GRACE_SECONDS
# The wall clock may jump, or the host may sleep.
_LONGEST_WAIT_SECONDS = 30.0

log = logs.logger("shim")


async def sleep_until(moment: float) -> None:
    """Waits until the wall clock shows that time."""
    while (wait := moment - time.time()) > 0:  # noqa: ASYNC110
        await asyncio.sleep(min(wait, _LONGEST_WAIT_SECONDS))


async def keep_ending(
    holds: Callable[[], Mapping[str, Hold]], end: Callable[[str], Awaitable[None]], changed: lifecycle.Signal
) -> None:
    """Runs until it is cancelled. One hold that is slow to end delays no other."""
    ending: set[str] = set()

    def is_due(name: str) -> bool:
        return name in holds() and holds()[name].is_due

    async def see_to_end(name: str) -> None:
        while is_due(name):
            try:
                await end(name)
            except GpufleetError as error:
                log.error("a hold could not expire", hold=name, reason=str(error))
            if is_due(name):
                await asyncio.sleep(_LONGEST_WAIT_SECONDS)
        ending.remove(name)

    async with asyncio.TaskGroup() as tasks:
        while True:
            now = time.time()
            waits = {name: hold.expire_time - now for name, hold in holds().items() if hold.expire_time}
            for name in {name for name, wait in waits.items() if wait <= 0} - ending:
                ending.add(name)
                tasks.create_task(see_to_end(name))
            wait = min([_LONGEST_WAIT_SECONDS, *(wait for wait in waits.values() if wait > 0)])
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait if waits else None):
                    await changed.wait()
