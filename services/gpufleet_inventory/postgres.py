"""Connections to PostgreSQL that never hang, and the advisory locks that gpufleet takes there."""

import enum
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
import sqlalchemy as sa

# A session that holds a lock and says nothing for this long is ended, which frees all that it holds.
SILENCE_SECONDS = 15.0
# Longer, so that a wait for a silent session's lock succeeds.
ANSWER_SECONDS = 25.0

_DEFAULTS = {
    "application_name": "gpufleet",
    "client_encoding": "utf8",
    "connect_timeout": 5,
    "tcp_user_timeout": 10_000,
}


class Lock(enum.IntEnum):
    """A lock's first key. These must never change, as replicas of two releases may meet."""

    MIGRATING = 0x67707500
    WRITING = 0x67707501
    # Shared. The second key tells a replica's certificate authority.
    MEMBER = 0x67707502
    # Shared. It lets a silent listener be ended, as it would hold up the queue of notifications.
    LISTENING = 0x67707503
    SHARE = 0x67707504
    CLAIM = 0x67707505


OUR_LOCKS = f"""
    SELECT pid, classid::bigint AS kind, objid::bigint AS key FROM pg_locks
    WHERE locktype = 'advisory' AND granted AND objsubid = 2 AND classid BETWEEN {min(Lock)} AND {max(Lock)}
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


def engine(url: sa.URL) -> sa.Engine:
    return sa.create_engine(
        "postgresql+psycopg://",
        creator=lambda: _Connection.connect(**settings(url)),
        isolation_level="REPEATABLE READ",
        pool_pre_ping=True,
    )


def settings(url: sa.URL) -> dict[str, Any]:
    """For libpq, which takes the rest from its own variables and files."""
    _, given = url.set(drivername="postgresql+psycopg").get_dialect()().create_connect_args(url)
    return _DEFAULTS | dict(given)


def ending_when_silent() -> str:
    milliseconds = round(SILENCE_SECONDS * 1000)
    return (
        f"SELECT set_config('idle_session_timeout', '{milliseconds}', false), "
        f"set_config('idle_in_transaction_session_timeout', '{milliseconds}', false)"
    )


def ending_the_stuck() -> str:
    """The server's own timeouts do not run while a client is half-way through a message."""
    return f"""
        SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE pid IN (SELECT pid FROM ({OUR_LOCKS}) AS locks WHERE kind <> {Lock.MIGRATING})
        AND usename = current_user AND wait_event_type = 'Client'
        AND state_change < clock_timestamp() - interval '{SILENCE_SECONDS} seconds'
    """


def members_without(authority: bytes) -> str:
    return f"SELECT 1 FROM ({OUR_LOCKS}) AS locks WHERE kind = {Lock.MEMBER} AND key <> {key_of(authority)}"


def key_of(name: bytes) -> int:
    return zlib.crc32(name) >> 1


@contextmanager
def holding(engine: sa.Engine, lock: Lock) -> Iterator[sa.Connection]:
    """The connection's next snapshot has all that the last holder wrote."""
    with engine.connect() as connection:
        try:
            connection.exec_driver_sql(f"SELECT pg_advisory_lock({lock}, 0)")
            connection.commit()
            yield connection
        finally:
            connection.invalidate()


class _Connection(psycopg.Connection[Any]):
    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        """TCP's own timeouts cannot tell when a server is frozen, or is gone from behind a proxy."""
        deadline = time.monotonic() + ANSWER_SECONDS
        try:
            return super().wait(gen, interval, timeout or ANSWER_SECONDS + interval)
        except Exception:
            if time.monotonic() < deadline:
                raise
            self.close()
            raise psycopg.OperationalError(f"it gave no answer in {ANSWER_SECONDS:g} s") from None
