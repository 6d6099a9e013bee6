"""Defines how an inventory coordinates with the other replicas that use its database."""

import asyncio
import contextlib
import os
import zlib
from collections.abc import Awaitable, Callable, Iterator

import sqlalchemy as sa

# Hosts, clusters and the webhook fall into these by their keys. Replicas of two releases must agree on it.
SHARDS = 256
# How often it looks at the database, if nobody tells it to.
HEARTBEAT_SECONDS = 1.0

# It has dropped what is no longer this replica's by the time it returns.
ShardsListener = Callable[[], Awaitable[None]]


def shard_of(key: str) -> int:
    return zlib.crc32(key.encode()) % SHARDS


class Replica:
    """A replica's shards and locks. This base class is for a sole replica, as on SQLite."""

    def __init__(self, engine: sa.Engine) -> None:
        self.engine = engine
        self.id = os.urandom(8).hex()
        # Held for every use of `session`, and while the shards change.
        self.session_lock = asyncio.Lock()
        self._on_new_shards: list[ShardsListener] = []
        self._shards = frozenset(range(SHARDS))

    def covers(self, key: str) -> bool:
        return shard_of(key) in self._shards

    @contextlib.contextmanager
    def listening(self, on_new_shards: ShardsListener) -> Iterator[None]:
        self._on_new_shards.append(on_new_shards)
        try:
            yield
        finally:
            self._on_new_shards.remove(on_new_shards)

    def session(self) -> sa.Engine | sa.Connection:
        """Where changes are written."""
        return self.engine

    async def rebalance(self, catch_up: Callable[[], Awaitable[None]]) -> None:
        """Call it while holding `session_lock`. Takes the shards that are due to it, and gives up the rest.

        It catches up before it acts on a shard, as the last holder may have written a moment ago.
        """

    async def lock_writes(self) -> None:
        """Call it while holding `session_lock`. Keeps the other replicas from writing."""

    async def unlock_writes(self, *, has_written: bool) -> None:
        """Call it while holding `session_lock`."""

    async def live_among(self, replica_ids: set[str]) -> set[str]:
        """Which of these other replicas are running. Call it while holding `session_lock`."""
        return set()

    async def claim(self, name: str) -> bool:
        """Keeps a name from the other replicas, unless one of them has it."""
        return True

    async def unclaim(self, name: str) -> None:
        pass

    async def wait_for_change(self) -> None:
        """Until the database may have changed, and at most a heartbeat."""
        await asyncio.sleep(HEARTBEAT_SECONDS)
