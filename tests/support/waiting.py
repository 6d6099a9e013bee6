"""Waits for a condition. The limit only ends a test that has failed; it measures nothing."""

import asyncio
import inspect
import time

PATIENCE = 120


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.03)
    return result


async def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while True:
        result = condition()
        if result := (await result if inspect.isawaitable(result) else result):
            return result
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.02)
