"""Keeps two small fleets busy for an hour, and fails if a service's memory, threads or open files grow."""

import importlib
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import click
import psutil
import pytest

from benchmarks.churn import Churn
from benchmarks.harness import Bench, Started
from benchmarks.heap import Heap

_ROUND_SECONDS = 1
# A shim's list of answers is full after about 1,350 rounds, and a host's flapping is remembered for 900.
_WARM_UP_ROUNDS = 1600
_ROUNDS_A_SAMPLE = 360


class Use(NamedTuple):
    private_mb: float
    threads: float
    open_files: float

    @classmethod
    def of(cls, service: Started) -> "Use":
        process = psutil.Process(service.pid)
        # Without the pages of files, which the kernel takes back when it likes, and so could hide a leak.
        memory = process.memory_info()
        return cls((memory.rss - memory.shared) / 1e6, process.num_threads(), process.num_fds())


# Allocators and pools breathe a little.
_USE_MARGIN = Use(private_mb=2, threads=2, open_files=2)
_MALLOC_MARGIN_MB = 0.5
# So one object that leaks in every other round is caught.
_OBJECTS_MARGIN_A_ROUND = 0.4


@click.command()
@click.option("--minutes", type=click.IntRange(1), default=60, show_default=True)
@click.option("--cold", is_flag=True, help="Skip the warm-up. The bounded lists then fill, and it fails.")
def main(minutes: int, cold: bool) -> None:
    """The minutes are counted after a warm-up, which takes about 35 more."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        fleets = {
            name: Churn(Bench(Path(tempfile.mkdtemp(dir=folder)), stack), url)
            for name, url in _databases(stack).items()
        }
        services = {
            f"{database}, {name}": service
            for database, fleet in fleets.items()
            for name, service in fleet.processes.items()
        }
        rounds = (
            {name: Use.of(service) for name, service in services.items()} for _ in _play(*fleets.values())
        )
        for fleet in () if cold else fleets.values():
            fleet.fill_removals()
        use_before = _medians(list(itertools.islice(rounds, 10 if cold else _WARM_UP_ROUNDS)))
        heap_before = {name: Heap.of(service) for name, service in services.items()}
        made_before = {name: fleet.allocations_made for name, fleet in fleets.items()}
        start, samples = time.monotonic(), []
        while time.monotonic() < start + 60 * minutes:
            samples.append(next(rounds))
            if len(samples) % _ROUNDS_A_SAMPLE == 0:
                _compare(f"After {len(samples)} rounds", use_before, _medians(samples), _USE_MARGIN)
        heap = {name: Heap.of(service) for name, service in services.items()}
        heap_margin = Heap(int(_OBJECTS_MARGIN_A_ROUND * len(samples)), _MALLOC_MARGIN_MB)
        made = {name: fleet.allocations_made - made_before[name] for name, fleet in fleets.items()}
        print(f"\nAllocations made, which half the rounds must: {made}")
        verdicts = [
            min(made.values()) < len(samples) / 2,
            _compare(f"At the end, {len(samples)} rounds", use_before, _medians(samples), _USE_MARGIN),
            _compare("In use on the heap", heap_before, heap, heap_margin),
        ]
    sys.exit(any(verdicts))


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


def _play(*fleets: Churn) -> Iterator[None]:
    """At one pace throughout, as what is remembered for some minutes takes more room at a faster one."""
    for number in itertools.count():
        due = time.monotonic() + _ROUND_SECONDS
        for fleet in fleets:
            fleet.play_round(number)
        time.sleep(max(0, due - time.monotonic()))
        yield


def _medians(samples: list[dict[str, Use]]) -> dict[str, Use]:
    latest = samples[-_ROUNDS_A_SAMPLE:]
    return {
        name: Use(*map(statistics.median, zip(*(sample[name] for sample in latest), strict=True)))
        for name in latest[0]
    }


def _compare(
    title: str, before: Mapping[str, Use | Heap], now: Mapping[str, Use | Heap], margin: Use | Heap
) -> bool:
    """Prints a table, and returns whether anything has grown."""
    print(f"\n{title:32}" + "".join(f"{field:>20}" for field in margin._fields))
    verdicts = []
    for name, figures in now.items():
        growth = [value - then for value, then in zip(figures, before[name], strict=True)]
        verdicts.append(any(more > most for more, most in zip(growth, margin, strict=True)))
        cells = (
            f"{round(value, 2):g} ({round(more, 2):+g})" for value, more in zip(figures, growth, strict=True)
        )
        print(f"{name:32}" + "".join(f"{cell:>20}" for cell in cells) + "  GREW" * verdicts[-1], flush=True)
    return any(verdicts)


if __name__ == "__main__":
    main()
