"""Keeps two small fleets busy for an hour, and fails if a service's memory, threads or open files grow."""

import importlib
import itertools
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import click
import psutil
import pytest

from benchmarks.churn import Churn
from benchmarks.harness import Bench

# They fill the caches, and the garbage that waits for its collector, within the warm-up.
_UNPAUSED_ROUNDS = 400
_ROW = "{:32}{:>22}{:>14}{:>14}  {}"


class Use(NamedTuple):
    memory_mb: float
    threads: float
    files: float

    @classmethod
    def of(cls, pid: int) -> "Use":
        process = psutil.Process(pid)
        # Without the pages of files, which the kernel takes back when it likes, and so could hide a leak.
        memory = process.memory_info()
        return cls((memory.rss - memory.shared) / 1e6, process.num_threads(), process.num_fds())

    def has_grown_from(self, before: "Use") -> bool:
        """Pools of threads and connections breathe a little. A leak in each round would add hundreds."""
        allowed = Use(before.memory_mb + 3, before.threads + 2, before.files + 2)
        return any(now > most for now, most in zip(self, allowed, strict=True))


Sample = dict[str, Use]


@click.command()
@click.option("--minutes", type=click.FloatRange(0, min_open=True), default=60, show_default=True)
@click.option(
    "--pause", type=click.FloatRange(0), default=5, show_default=True, help="Seconds between rounds."
)
def main(minutes: float, pause: float) -> None:
    """The first fifth of the time warms up. The next tenth is compared with the last."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        fleets = {
            name: Churn(Bench(Path(tempfile.mkdtemp(dir=folder)), stack), url)
            for name, url in _databases(stack).items()
        }
        start, numbers, tenths = time.monotonic(), itertools.count(), list[Sample]()
        for tenth in range(1, 11):
            samples: list[Sample] = []
            while not samples or time.monotonic() < start + tenth * minutes * 6:
                number = next(numbers)
                for fleet in fleets.values():
                    fleet.play_round(number)
                time.sleep(pause if number >= _UNPAUSED_ROUNDS else 0)
                samples.append(_sample(fleets))
            tenths.append(_medians(samples))
            print(f"\nAfter {tenth * minutes / 10:g} minutes and {number + 1} rounds:")
            has_grown = _compare(tenths[:3][-1], tenths[-1])
    sys.exit(has_grown)


def _databases(stack: ExitStack) -> dict[str, str | None]:
    # By name, as the tests are not typed.
    postgres = importlib.import_module("tests.support.postgres")
    try:
        return {
            "SQLite": None,
            "PostgreSQL": stack.enter_context(closing(postgres.Postgres())).new_database(),
        }
    except pytest.skip.Exception as absence:
        print(f"PostgreSQL: skipped, {absence}")
        return {"SQLite": None}


def _sample(fleets: dict[str, Churn]) -> Sample:
    return {
        f"{database}, {name}": Use.of(process.pid)
        for database, fleet in fleets.items()
        for name, process in fleet.processes.items()
    }


def _medians(samples: list[Sample]) -> Sample:
    return {
        name: Use(*map(statistics.median, zip(*(each[name] for each in samples), strict=True)))
        for name in samples[0]
    }


def _compare(before: Sample, now: Sample) -> bool:
    print(_ROW.format("PROCESS", "MEMORY, MB", "THREADS", "OPEN FILES", "").rstrip())
    for name, use in now.items():
        figures = (
            f"{value:.{digits}f} ({value - then:+.{digits}f})"
            for value, then, digits in zip(use, before[name], (1, 0, 0), strict=True)
        )
        print(_ROW.format(name, *figures, "GREW" * use.has_grown_from(before[name])).rstrip(), flush=True)
    return any(use.has_grown_from(before[name]) for name, use in now.items())


if __name__ == "__main__":
    main()
