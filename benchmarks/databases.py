"""A database for one run: making it, filling it, and telling whether anything was written to it."""

import functools
import sqlite3
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_inventory.store import database
from gpufleet_inventory.store.transactions import Change, Transactions


@dataclass(frozen=True)
class Database:
    url: str
    # Differs after any write.
    version: Callable[[], object]


def fill(url: str | None, state_dir: Path, instances: list[Instance]) -> None:
    """In one transaction, while no inventory runs. Their revisions count from 1."""
    with database.opened(database.locate(url, state_dir)) as engine:
        Transactions(engine).apply(Change(added=instances), revision=len(instances))


@contextmanager
def sqlite(folder: Path) -> Iterator[Database]:
    path = folder / "inventory.db"
    with ExitStack() as held:
        # Not before the inventory has made the file.
        connection = functools.cache(lambda: held.enter_context(closing(sqlite3.connect(path))))
        yield Database(f"sqlite:///{path}", lambda: connection().execute("PRAGMA data_version").fetchone())


@contextmanager
def postgresql(server_url: str) -> Iterator[Database]:
    """A new one on that server, which is dropped afterwards."""
    import psycopg
    from psycopg import sql

    name = f"gpufleet_bench_{uuid.uuid4().hex}"
    server = urlsplit(server_url)
    url = f"{server.scheme}://{server.netloc}/{name}?{server.query}".rstrip("?")

    def version() -> object:
        # Each row has the id of the transaction that last wrote it.
        rows = sql.SQL("SELECT count(*), sum(xmin::text::bigint) FROM {}")
        with psycopg.connect(url) as connection:
            tables = connection.execute("SELECT relname FROM pg_stat_user_tables ORDER BY 1").fetchall()
            return [connection.execute(rows.format(sql.Identifier(*table))).fetchone() for table in tables]

    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        try:
            yield Database(url, version)
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
