"""An inventory's database from the outside, whichever kind it is."""

import contextlib

import sqlalchemy as sa

from gpufleet_inventory.store import database, postgres

_RAISING = "RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'disk full'; END $$"


class Database:
    def __init__(self, url, state_dir):
        self.location = database.locate(url, state_dir)
        self.is_sqlite = not str(url).startswith("postgres")

    def execute(self, *statements, **values):
        with database.connected(self.location) as engine, engine.begin() as connection:
            for statement in statements:
                result = connection.execute(sa.text(statement), values)
            return result.all() if result.returns_rows else None

    def contents(self):
        tables = ("instance", "record", "counter", "receipt", "event", "baseline")
        return {name: sorted(map(tuple, self.execute(f"SELECT * FROM {name}"))) for name in tables}

    def shares(self):
        """By the process id of the session that holds them."""
        locks = f"({postgres.OUR_LOCKS}) AS locks WHERE kind = {postgres.Lock.SHARD}"
        return dict(self.execute(f"SELECT pid, array_agg(key) FROM {locks} GROUP BY pid"))

    @contextlib.contextmanager
    def full(self, write="UPDATE ON counter"):
        if self.is_sqlite:
            self.execute(f"CREATE TRIGGER no BEFORE {write} BEGIN SELECT RAISE(ABORT, 'disk full'); END")
        else:
            self.execute(
                f"CREATE FUNCTION no() {_RAISING}", f"CREATE TRIGGER no BEFORE {write} EXECUTE FUNCTION no()"
            )
        yield
        self.execute("DROP TRIGGER no" if self.is_sqlite else "DROP FUNCTION no CASCADE")

    @contextlib.contextmanager
    def counting_commits(self):
        """Yields a function whose result changes with every write."""
        rows = " UNION ALL ".join(f"SELECT xmin::text FROM {name}" for name in (*self.contents(), "journal"))
        statement = "PRAGMA data_version" if self.is_sqlite else f"{rows} ORDER BY 1"
        with database.connected(self.location, only_reads=True) as engine, engine.connect() as connection:

            def commits():
                with connection.begin():
                    return connection.exec_driver_sql(statement).all()

            yield commits
