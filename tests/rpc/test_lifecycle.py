import asyncio
import contextlib

from gpufleet_rpc import lifecycle


async def test_a_task_that_swallows_a_cancellation_is_still_stopped():
    swallowed = asyncio.Event()

    async def deaf_once():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        swallowed.set()
        await asyncio.Event().wait()

    async with asyncio.timeout(60), lifecycle.in_background(deaf_once(), lifecycle.abort):
        await asyncio.sleep(0)
    assert swallowed.is_set()
