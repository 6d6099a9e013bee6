"""Finds the database, opens it and brings its schema up to date."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import alembic.command
import alembic.config
import sqlalchemy as sa
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from gpufleet_inventory.store import sqlite
from gpufleet_rpc import state_files
from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError, UnavailableError

# An SQLite file, or the settings for a PostgreSQL database.
Location = Path | Mapping[str, str]

_MIGRATIONS = Path(__file__).with_name("migrations")


def locate(url: str | None, state_dir: Path) -> Location:
    if not url:
        return state_dir / "inventory.db"
    if url.startswith(("postgresql://", "postgres://")):
        from gpufleet_inventory.store import postgres

        if (server := postgres.parse(url)) is not None:
            return server
    with suppress(sa.exc.ArgumentError, ValueError):
        parsed = sa.make_url(url)
        if parsed.get_backend_name() == "sqlite" and parsed.database not in (None, "", ":memory:"):
            return Path(str(parsed.database)).resolve()
    # The URL is not repeated, as it may hold a password.
    raise InvalidArgumentError(
        "The database must be a URL such as sqlite:////srv/fleet.db or postgresql://user@host/gpufleet, "
        "with no parameters but libpq's. In a password, write @ as %40, / as %2F and % as %25."
    )


def describe(location: Location) -> str:
    if isinstance(location, Path):
        return str(location)
    from gpufleet_inventory.store import postgres

    return postgres.describe(location)


def _reason(error: Exception) -> str:
    """Why the database failed, in one line, without the statement and its values."""
    cause = getattr(error, "orig", None) or getattr(error, "strerror", None) or error
    return str(cause).partition("\n")[0].rstrip(".")


@contextmanager
def opened(location: Location) -> Iterator[sa.Engine]:
    """For an inventory, which has an SQLite file to itself."""
    with ExitStack() as held:
        if isinstance(location, Path):
            if sqlite.is_damaged(location):
                raise state_files.DamagedError(
                    location, "`gpufleet restore` sets it aside, and restores a backup."
                )
            refusal = (
                f"Another inventory is using {location}. Stop it, or give this one its own --state-dir. "
                "Replicas need PostgreSQL."
            )
            held.enter_context(sqlite.exclusive(location, refusal))
        engine = held.enter_context(connected(location))
        if not isinstance(location, Path):
            from gpufleet_inventory.store import postgres

            postgres.end_silent_transactions(engine)
        migrate(engine, location)
        yield engine


@contextmanager
def connected(location: Location, *, only_reads: bool = False) -> Iterator[sa.Engine]:
    """Each transaction reads one snapshot."""
    if isinstance(location, Path):
        engine = sqlite.engine(location, only_reads=only_reads)
    else:
        from gpufleet_inventory.store import postgres

        engine = postgres.engine(location, only_reads=only_reads)
    try:
        yield engine
    finally:
        engine.dispose()


@contextmanager
def unavailable_on_failure() -> Iterator[None]:
    try:
        yield
    except sa.exc.DBAPIError as error:
        raise UnavailableError(f"The inventory's database failed: {_reason(error)}.") from None


@contextmanager
def failing_as(action: str) -> Iterator[None]:
    try:
        yield
    except (sa.exc.DBAPIError, OSError) as error:
        raise FailedPreconditionError(f"Cannot {action}: {_reason(error)}.") from None


def migrate(engine: sa.Engine, location: Location, schema: str = "head") -> None:
    with failing_as(f"open the database {describe(location)}"):
        if isinstance(location, Path):
            sqlite.create(location)
            _upgrade(engine, location, schema)
            with engine.raw_connection() as connection:
                connection.cursor().execute("PRAGMA journal_mode = WAL")
        else:
            from gpufleet_inventory.store import postgres

            with postgres.holding(engine, postgres.Lock.MIGRATING):
                _upgrade(engine, location, schema)


def schema_of(connection: sa.Connection, location: Location) -> str | None:
    """None for an empty database. One that this release cannot use is refused."""
    known = {script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions()}
    found = MigrationContext.configure(connection).get_current_heads()
    if not known.issuperset(found):
        raise FailedPreconditionError(
            f"The database {describe(location)} is from a newer release of gpufleet, and was left as it is. "
            "Upgrade gpufleet to open it."
        )
    if not found and sa.inspect(connection).get_table_names():
        raise FailedPreconditionError(
            f"The database {describe(location)} is not gpufleet's, and was left as it is."
        )
    return found[0] if found else None


def _upgrade(engine: sa.Engine, location: Location, schema: str) -> None:
    with engine.begin() as connection:
        schema_of(connection, location)
        config = _config()
        config.attributes["connection"] = connection
        alembic.command.upgrade(config, schema)


def _config() -> alembic.config.Config:
    config = alembic.config.Config()
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    return config
