"""Waits for a condition, and says what it saw if it gives up.

The limit only ends a test that has failed; it measures nothing.
"""

import asyncio
import contextlib
import inspect
import time

from tests.support.tracing import Trace, describe

PATIENCE = 120


def until(condition):
    __tracebackhide__ = True
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        if result := condition():
            return result
        time.sleep(0.03)
    with Trace(inspect.currentframe()) as trace:
        result = condition()
    return result or _give_up(condition, result, trace)


async def eventually(condition):
    """Like `until`. The condition may return an awaitable."""
    __tracebackhide__ = True
    deadline = time.monotonic() + PATIENCE
    while True:
        is_last = time.monotonic() >= deadline
        async with patiently(lambda: f"The condition has not returned: {describe(condition)}"):
            with Trace(inspect.currentframe()) if is_last else contextlib.nullcontext() as trace:
                result = condition()
                result = await result if inspect.isawaitable(result) else result
        if result or is_last:
            return result or _give_up(condition, result, trace)
        await asyncio.sleep(0.02)


@contextlib.asynccontextmanager
async def patiently(seen):
    """Limits a block that may hang, such as a read from a stream. `seen()` says how far it got."""
    __tracebackhide__ = True
    try:
        async with asyncio.timeout(PATIENCE) as limit:
            yield
    except TimeoutError as error:
        if not limit.expired():
            raise
        raise AssertionError(f"Gave up after {PATIENCE} s.\n{seen()}") from error


def _give_up(condition, result, trace):
    __tracebackhide__ = True
    raise AssertionError(
        f"Gave up after {PATIENCE} s waiting for {describe(condition)}\n"
        f"Its last result was {result!r}, and it saw:\n{trace}"
    )
