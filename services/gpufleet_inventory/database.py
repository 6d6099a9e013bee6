"""Opens the database and brings its schema up to date."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import alembic.command
import alembic.config
import sqlalchemy as sa
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from gpufleet_rpc import state_files
from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError

_MIGRATIONS = Path(__file__).with_name("migrations")


def locate(url: str | None, state_dir: Path) -> Path:
    if url is None:
        return state_dir / "inventory.db"
    try:
        parsed = sa.make_url(url)
    except (sa.exc.ArgumentError, ValueError):
        parsed = None
    # The URL is not repeated, as it may hold a password.
    if not parsed or parsed.get_backend_name() != "sqlite" or parsed.database in (None, "", ":memory:"):
        raise InvalidArgumentError("The database must be an SQLite file, such as sqlite:////srv/fleet.db.")
    return Path(str(parsed.database)).resolve()


@contextmanager
def opened(path: Path) -> Iterator[sa.Engine]:
    refusal = f"Another inventory is using {path}. Stop it, or give this one its own --state-dir."
    with ExitStack() as held:
        held.enter_context(state_files.exclusive(path.with_name(f"{path.name}.lock"), refusal))
        engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)))
        held.callback(engine.dispose)
        sa.event.listen(engine, "connect", _leave_transactions_to_us)
        sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
        try:
            if not path.exists():
                path.touch(0o600)
            _migrate(engine, path)
            with engine.raw_connection() as connection:
                connection.cursor().execute("PRAGMA journal_mode = WAL")
        except (sa.exc.DBAPIError, OSError) as error:
            reason = error.strerror if isinstance(error, OSError) else error.orig
            raise FailedPreconditionError(f"Cannot open the database {path}: {reason}.") from None
        yield engine


def _leave_transactions_to_us(connection: Any, _record: object) -> None:
    """Left alone, sqlite3 would run a migration outside any transaction."""
    connection.isolation_level = None
    connection.execute("PRAGMA synchronous = FULL")


def _migrate(engine: sa.Engine, path: Path) -> None:
    config = alembic.config.Config()
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    with engine.begin() as connection:
        found = MigrationContext.configure(connection).get_current_heads()
        if not known.issuperset(found):
            raise FailedPreconditionError(
                f"The database {path} is from a newer release of gpufleet, and was left as it is. "
                "Upgrade gpufleet to open it."
            )
        if not found and sa.inspect(connection).get_table_names():
            raise FailedPreconditionError(f"The database {path} is not gpufleet's, and was left as it is.")
        config.attributes["connection"] = connection
        alembic.command.upgrade(config, "head")
