"""Coordinates the replicas that share a PostgreSQL database: membership, shards and locks.

One session holds its shards, as advisory locks, and makes all its writes. So a replica that has lost its
shards has lost the means to write as well, and it drops what it knew of them before it gets a new session.
"""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import psycopg
import sqlalchemy as sa

from gpufleet_inventory.store import postgres, replica
from gpufleet_inventory.store.database import unavailable_on_failure
from gpufleet_inventory.store.journal import SupersededError
from gpufleet_inventory.store.postgres import OUR_LOCKS, Lock, Settings, key_of
from gpufleet_inventory.store.replica import SHARDS, Replica
from gpufleet_rpc import errors, lifecycle, logs

_CHANNEL = "gpufleet"
# Bounds what a busy replica's writes cost the others.
_CATCH_UP_PAUSE_SECONDS = 0.01

log = logs.logger("inventory")


@contextlib.asynccontextmanager
async def joined(engine: sa.Engine, server: Settings, authority: bytes) -> AsyncIterator[Replica]:
    member = _PostgresReplica(engine, server, authority)
    try:
        # Nothing is loaded yet, so there is nothing to catch up with.
        await member.rebalance(catch_up=lambda: asyncio.sleep(0))
        async with lifecycle.in_background(member.keep_listening(), lifecycle.abort):
            yield member
    finally:
        member.may_join = False
        async with member.session_lock:
            member.leave()


class _PostgresReplica(Replica):
    def __init__(self, engine: sa.Engine, server: Settings, authority: bytes) -> None:
        super().__init__(engine)
        self._shards = frozenset()
        # A deploy may outlast the inventory's stop.
        self.may_join = True
        self._server = server
        self._authority = authority
        self._session: sa.Connection | None = None
        self._has_changed = asyncio.Event()
        self._rebalance_due = 0.0
        # What it sends after a write, in the form that release 0.1.0 reads.
        self._notice = json.dumps([self.id, "changed", None])

    def session(self) -> sa.Connection:
        # Used again, a broken connection would quietly reconnect, without its locks.
        if self._session is None or self._session.invalidated:
            raise errors.UnavailableError("The inventory has lost its connection to the database.")
        return self._session

    def leave(self) -> None:
        if session := self._session:
            self._session = None
            session.invalidate()
            session.close()

    async def rebalance(self, catch_up: Callable[[], Awaitable[None]]) -> None:
        if time.monotonic() < self._rebalance_due:
            return
        locks = await self._ask_or_rejoin(f"SELECT kind, key FROM ({OUR_LOCKS}) AS locks")
        self._rebalance_due = time.monotonic() + replica.HEARTBEAT_SECONDS / 2
        due = math.ceil(SHARDS / sum(kind == Lock.MEMBER for kind, _ in locks))
        free = set(range(SHARDS)) - {key for kind, key in locks if kind == Lock.SHARD}
        each_shard = "SELECT shard FROM unnest(CAST(:shards AS integer[])) AS shard WHERE"
        if surplus := sorted(self._shards)[due:]:
            await self._hold(self._shards.difference(surplus))
            await self._ask(f"{each_shard} pg_advisory_unlock({Lock.SHARD}, shard)", shards=surplus)
        elif wanted := sorted(free)[: due - len(self._shards)]:
            won = await self._ask(f"{each_shard} pg_try_advisory_lock({Lock.SHARD}, shard)", shards=wanted)
            try:
                await catch_up()
            except Exception:
                self.leave()
                raise
            await self._hold(self._shards.union(shard for (shard,) in won))

    async def lock_writes(self) -> None:
        await self._ask_or_rejoin(f"SELECT pg_advisory_lock({Lock.WRITING}, 0)")

    async def unlock_writes(self, *, has_written: bool) -> None:
        notify = f", pg_notify('{_CHANNEL}', :payload)" if has_written else ""
        with contextlib.suppress(errors.UnavailableError):
            await self._ask(f"SELECT pg_advisory_unlock({Lock.WRITING}, 0){notify}", payload=self._notice)

    async def live_among(self, replica_ids: set[str]) -> set[str]:
        asking = self._ask(f"SELECT key FROM ({OUR_LOCKS}) AS locks WHERE kind = {Lock.ALIVE}")
        keys = {key for (key,) in await lifecycle.uninterrupted(asking)}
        return {replica_id for replica_id in replica_ids if key_of(replica_id.encode()) in keys}

    async def claim(self, name: str) -> bool:
        async with self.session_lock:
            asking = self._ask_or_rejoin(
                f"SELECT pg_try_advisory_lock({Lock.CLAIM}, {key_of(name.encode())})"
            )
            [(is_won,)] = await lifecycle.uninterrupted(asking)
            return bool(is_won)

    async def unclaim(self, name: str) -> None:
        async with self.session_lock:
            with contextlib.suppress(errors.UnavailableError):
                asking = self._ask(f"SELECT pg_advisory_unlock({Lock.CLAIM}, {key_of(name.encode())})")
                await lifecycle.uninterrupted(asking)

    async def wait_for_change(self) -> None:
        await asyncio.sleep(_CATCH_UP_PAUSE_SECONDS)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(replica.HEARTBEAT_SECONDS):
                await self._has_changed.wait()
        self._has_changed.clear()

    async def keep_listening(self) -> None:
        """What is missed between connections is found at the next heartbeat."""
        while True:
            with contextlib.suppress(psycopg.Error, TimeoutError):
                await self._listen()
            await asyncio.sleep(replica.HEARTBEAT_SECONDS)

    async def _listen(self) -> None:
        listener = await psycopg.AsyncConnection.connect(
            autocommit=True, **postgres.with_defaults(self._server)
        )
        try:
            statement = f"SELECT pg_advisory_lock_shared({Lock.LISTENING}, 0); LISTEN {_CHANNEL}"
            while True:
                async with asyncio.timeout(postgres.ANSWER_SECONDS):
                    await listener.execute(statement)
                async for notice in listener.notifies(timeout=replica.HEARTBEAT_SECONDS):
                    if notice.payload != self._notice:
                        self._has_changed.set()
                statement = postgres.ending_the_stuck()
        finally:
            await listener.close()

    async def _hold(self, shards: frozenset[int]) -> None:
        if shards != self._shards:
            self._shards = shards
            log.info("shards changed", held=len(shards), of=SHARDS)
            for listener in self._on_new_shards:
                await listener()

    async def _ask_or_rejoin(self, statement: str) -> Sequence[Any]:
        with contextlib.suppress(errors.UnavailableError):
            return await self._ask(statement)
        await self._hold(frozenset())
        await asyncio.to_thread(self._join)
        return await self._ask(statement)

    def _join(self) -> None:
        if not self.may_join:
            raise errors.UnavailableError("The inventory is stopping.")
        with unavailable_on_failure():
            self._session = self.engine.connect()
        self._execute(postgres.ending_when_silent("idle_session_timeout"))
        self._execute(f"SELECT pg_advisory_lock_shared({Lock.MEMBER}, {key_of(self._authority)})")
        self._execute(f"SELECT pg_advisory_lock_shared({Lock.ALIVE}, {key_of(self.id.encode())})")
        if self._execute(postgres.members_without(self._authority)):
            self.leave()
            # If it was a member before, a restore has put other keys into its folder.
            raise SupersededError(
                "A replica with another certificate authority is using the database. "
                "Give every replica the same state folder."
            )

    async def _ask(self, statement: str, **values: object) -> Sequence[Any]:
        return await asyncio.to_thread(self._execute, statement, **values)

    def _execute(self, statement: str, **values: object) -> Sequence[Any]:
        try:
            with unavailable_on_failure(), self.session().begin():
                return self.session().execute(sa.text(statement), values).all()
        except errors.UnavailableError:
            # Nobody knows which locks it holds now.
            self.leave()
            raise
