import asyncio
import contextlib
import time

import pytest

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


async def test_uninterrupted_work_ends_before_its_cancelled_caller_does():
    may_end, ended = asyncio.Event(), []

    async def work():
        ended.append(await may_end.wait())

    caller = asyncio.create_task(lifecycle.uninterrupted(work()))
    for _ in range(3):
        await asyncio.sleep(0)
        caller.cancel()
    await asyncio.sleep(0)
    assert not caller.done()
    may_end.set()
    await asyncio.wait([caller])
    assert (caller.cancelled(), ended) == (True, [True])


async def test_a_pause_of_the_process_does_not_use_up_a_timeout():
    steps = []
    with pytest.raises(TimeoutError):
        async with lifecycle.timeout_without_pauses(0.12):
            await asyncio.sleep(0)
            time.sleep(0.2)  # noqa: ASYNC251
            await asyncio.sleep(0.01)
            steps.append("went on")
            await asyncio.Event().wait()
    assert steps == ["went on"]
