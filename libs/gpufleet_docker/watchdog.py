"""Detects a hung engine. A busy one still answers pings."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from gpufleet_docker import transport
from gpufleet_docker.errors import EngineDownError, EngineHungError

INTERVAL_SECONDS = 3.0
PING_SECONDS = 2.0


class Watchdog:
    """Pings the engine, and fails the calls that wait for it when it hangs."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._is_hung = False
        self._waits: set[asyncio.Timeout] = set()

    async def keep_watch(self, on_change: Callable[[], None]) -> None:
        """Calls `on_change` when the engine hangs, and when it no longer does."""
        while True:
            # One missed ping may be this process's own stall.
            is_hung = await self._ping_times_out() and await self._ping_times_out()
            if is_hung != self._is_hung:
                self._is_hung = is_hung
                while is_hung and self._waits:
                    if not (wait := self._waits.pop()).expired():
                        wait.reschedule(0)
                on_change()
            await asyncio.sleep(INTERVAL_SECONDS)

    @asynccontextmanager
    async def limit(self, seconds: float | None) -> AsyncIterator[None]:
        """Limits a wait for the engine, and ends it early if the engine hangs."""
        if self._is_hung:
            raise EngineHungError(self._url)
        with transport.failures_explained(self._url):
            async with asyncio.timeout(seconds) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.discard(wait)

    async def _ping_times_out(self) -> bool:
        try:
            async with transport.request(self._url, "GET", "/_ping", b"", {}, PING_SECONDS):
                return False
        except EngineDownError as error:
            return isinstance(error, EngineHungError)
