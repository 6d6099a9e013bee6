"""Opens PostgreSQL connections with timeouts, and defines gpufleet's advisory locks."""

import enum
import itertools
import os
import re
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

import psycopg
import sqlalchemy as sa

# A session that holds a lock and says nothing for this long is ended, which frees all that it holds.
SILENCE_SECONDS = 15.0
# Longer, so that a wait for a silent session's lock succeeds.
ANSWER_SECONDS = 25.0

# The parameters of libpq, which may hold a password.
Settings = Mapping[str, str]


class Lock(enum.IntEnum):
    """The kinds of advisory lock, each used as a lock's first key.

    These must never change, as replicas of two releases may meet.
    """

    MIGRATING = 0x67707500
    WRITING = 0x67707501
    # Shared. The second key tells a replica's certificate authority.
    MEMBER = 0x67707502
    # Shared. It lets a silent listener be ended, as it would hold up the queue of notifications.
    LISTENING = 0x67707503
    SHARD = 0x67707504
    CLAIM = 0x67707505
    # Shared. The second key tells a replica's id, by which the others find its assignments abandoned.
    ALIVE = 0x67707506


OUR_LOCKS = f"""
    SELECT pid, classid::bigint AS kind, objid::bigint AS key FROM pg_locks
    WHERE locktype = 'advisory' AND granted AND objsubid = 2 AND classid BETWEEN {min(Lock)} AND {max(Lock)}
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


def parse(url: str) -> Settings | None:
    """None if it is unfit. libpq's own reason may quote the password."""
    try:
        server = {key: str(value) for key, value in psycopg.conninfo.conninfo_to_dict(url).items()}
    except (psycopg.Error, ValueError):
        return None
    # A password's bare @ or / would leave the rest of it in these, and so in messages.
    has_stray = "@" in server.get("host", "") + server.get("dbname", "") or "?" in server.get("user", "")
    return None if has_stray or not re.fullmatch("[0-9,]*", server.get("port", "")) else server


def describe(server: Settings) -> str:
    user, hosts, ports, name = (server.get(key, "") for key in ("user", "host", "port", "dbname"))
    places = (
        (f"[{host}]" if ":" in host else quote(host, safe="")) + (port and f":{port}")
        for host, port in itertools.zip_longest(hosts.split(","), ports.split(","), fillvalue="")
    )
    return f"postgresql://{user and f'{user}@'}{','.join(places)}/{name}"


def engine(server: Settings, *, only_reads: bool) -> sa.Engine:
    return sa.create_engine(
        "postgresql+psycopg://",
        creator=lambda: _Connection.connect(**with_defaults(server, only_reads=only_reads)),
        isolation_level="REPEATABLE READ",
        pool_pre_ping=True,
    )


def with_defaults(server: Settings, *, only_reads: bool = False) -> dict[str, Any]:
    """libpq takes the rest from its own variables and files."""
    defaults = {
        "fallback_application_name": "gpufleet",
        "client_encoding": "utf8",
        "tcp_user_timeout": 10_000,
    }
    if "PGCONNECT_TIMEOUT" not in os.environ:
        defaults["connect_timeout"] = 5
    # A standby grants advisory locks too, so a replica would stay there after a failover.
    if "PGTARGETSESSIONATTRS" not in os.environ and not only_reads:
        defaults["target_session_attrs"] = "read-write"
    return {**defaults, **server}


def end_silent_transactions(engine: sa.Engine) -> None:
    """Or the rows that a paused replica has locked would stay so."""

    @sa.event.listens_for(engine, "connect")
    def limit(connection: Any, _record: object) -> None:
        connection.execute(ending_when_silent("idle_in_transaction_session_timeout"))
        connection.commit()


def ending_when_silent(setting: str) -> str:
    return f"SELECT set_config('{setting}', '{round(SILENCE_SECONDS * 1000)}', false)"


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
    """Each statement sees all that was written before it. Only a pause of this process loses the lock."""
    with engine.connect().execution_options(isolation_level="READ COMMITTED") as connection:
        try:
            connection.exec_driver_sql(f"SELECT pg_advisory_lock({lock}, 0)")
            with _never_silent(connection.connection.driver_connection):
                yield connection
        finally:
            connection.invalidate()


@contextmanager
def _never_silent(connection: Any) -> Iterator[None]:
    def keep_talking() -> None:
        with suppress(psycopg.Error):
            while not is_over.wait(SILENCE_SECONDS / 5):
                connection.execute("SELECT")

    is_over = threading.Event()
    (talking := threading.Thread(target=keep_talking)).start()
    try:
        yield
    finally:
        is_over.set()
        talking.join()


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
