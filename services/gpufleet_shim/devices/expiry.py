"""Ends holds when their time is up."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping

from gpufleet_rpc import lifecycle, logs
from gpufleet_rpc.errors import GpufleetError
from gpufleet_shim.devices.checkpoint import Hold

# The wall clock may jump, or the host may sleep.
_LONGEST_WAIT_SECONDS = 30.0

log = logs.logger("shim")


async def keep_ending(
    holds: Callable[[], Mapping[str, Hold]], end: Callable[[str], Awaitable[None]], changed: lifecycle.Signal
) -> None:
    """Runs until it is cancelled. A hold that outlasts its `end` is tried again after a pause."""

    async def try_to_end(name: str) -> None:
        try:
            await end(name)
        except GpufleetError as error:
            log.error("a hold could not expire", hold=name, reason=str(error))

    tried: dict[str, float] = {}
    while True:
        ends = {name: hold.expire_time for name, hold in holds().items() if hold.expire_time}
        tried = {name: at for name, at in tried.items() if time.monotonic() - at < _LONGEST_WAIT_SECONDS}
        waits = {name: at - time.time() for name, at in ends.items()}
        if due := [name for name, wait in waits.items() if wait <= 0 and name not in tried]:
            await asyncio.gather(*map(try_to_end, due))
            tried |= {name: time.monotonic() for name in due if name in holds() and holds()[name].is_due}
            continue
        wait = min([_LONGEST_WAIT_SECONDS, *(wait for wait in waits.values() if wait > 0)])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait if ends else None):
                await changed.wait()
