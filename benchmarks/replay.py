"""`python -m benchmarks.replay`: a real cluster's tasks through the planner, beside first-come first-fit.

The trace is Alibaba's cluster-trace-gpu-v2023, from Weng et al., "Beware of Fragmentation", USENIX ATC 2023.
It is read where it lies, and is no part of this project.
"""

import csv
import heapq
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.simulated_queue import SimulatedQueue, host
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.inventory.v1.queue_pb2 import Needs

HOUR, DAY = 3600, 86_400
# 99% of the tasks come from this day on. The few before it run for months.
FIRST_DAY = 115
_ROW = "{:40}{:>8}{:>8}{:>8}{:>8}{:>12}{:>8}{:>8}"


class Size(NamedTuple):
    """What a host has, or a task takes."""

    gpus: int
    milli_cpus: int
    memory_mib: int

    def holds(self, other: "Size") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))

    def plus(self, other: "Size", sign: int) -> "Size":
        return Size(*(mine + sign * theirs for mine, theirs in zip(self, other, strict=True)))


class Task(NamedTuple):
    submit_time: float
    seconds: float
    size: Size


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--hosts",
    "counts",
    type=click.IntRange(1),
    multiple=True,
    default=(5, 4),
    show_default=True,
    help="A size of fleet. It may be repeated.",
)
def main(folder: Path, counts: tuple[int, ...]) -> None:
    """Replay the trace in FOLDER, which has openb_pod_list_default.csv and openb_node_list_gpu_node.csv."""
    tasks = read_tasks(folder)
    print(f"{len(tasks):,} tasks, {sum(task.size.gpus > 1 for task in tasks)} of them with several GPUs.")
    for count in counts:
        _compare(choose_hosts(folder, tasks, count), tasks)


def _compare(hosts: Sequence[Size], tasks: Sequence[Task]) -> None:
    policies: dict[str, Callable[[], list[float]]] = {
        "First-come first-fit, strict": lambda: first_fit(hosts, tasks, skips=False),
        "First-come first-fit, skipping": lambda: first_fit(hosts, tasks, skips=True),
        "gpufleet, no time limits": lambda: planned(hosts, tasks, lambda _: 0),
        "gpufleet, time limits": lambda: planned(hosts, tasks, twice_in_whole_hours),
    }
    gpus = sum(size.gpus for size in hosts)
    print(f"\n{f'{len(hosts)} HOSTS, {gpus} GPUS':48}{'ALL WAITS, HOURS':>24}{'WITH SEVERAL GPUS':>28}")
    print(_ROW.format("POLICY", "GPU USE", *("MEAN", "MEDIAN", "P99") * 2))
    for name, policy in policies.items():
        starts = list(zip(tasks, policy(), strict=True))
        waits = [(task, (start - task.submit_time) / HOUR) for task, start in starts]
        every, several = [wait for _, wait in waits], [wait for task, wait in waits if task.size.gpus > 1]
        use = f"{gpu_use(starts, gpus):.1%}"
        print(_ROW.format(name, use, *_summary(every), *_summary(several)), flush=True)


def read_tasks(folder: Path) -> list[Task]:
    """A share of a GPU takes a whole one. A task that never ran has no run time, and is left out."""
    return sorted(
        Task(
            int(row["creation_time"]) - FIRST_DAY * DAY,
            int(row["deletion_time"]) - int(row["scheduled_time"]),
            Size(int(row["num_gpu"]), int(row["cpu_milli"]), int(row["memory_mib"])),
        )
        for row in _rows(folder / "openb_pod_list_default.csv")
        if row["scheduled_time"] and int(row["creation_time"]) >= FIRST_DAY * DAY
    )


def choose_hosts(folder: Path, tasks: Sequence[Task], count: int) -> list[Size]:
    """The trace's most common node, and last one of the most common that can hold any task."""
    rows = _rows(folder / "openb_node_list_gpu_node.csv")
    nodes = Counter(Size(int(row["gpu"]), int(row["cpu_milli"]), int(row["memory_mib"])) for row in rows)
    sizes = [size for size, _ in nodes.most_common()]
    large = next(size for size in sizes if all(size.holds(task.size) for task in tasks))
    return [*[sizes[0]] * (count - 1), large]


def twice_in_whole_hours(seconds: float) -> float:
    return math.ceil(2 * seconds / HOUR) * HOUR


def planned(hosts: Sequence[Size], tasks: Sequence[Task], limit: Callable[[float], float]) -> list[float]:
    """When the planner starts each task. `limit` gives its time limit from its run time."""
    queue = SimulatedQueue(
        host(f"host-{number:04}", size.gpus, cpus=size.milli_cpus // 1000, memory_mib=size.memory_mib)
        for number, size in enumerate(hosts)
    )
    for task in tasks:
        queue.run_until(task.submit_time)
        gpus, milli_cpus, memory_mib = task.size
        gpu = GpuRequest(spec=str(gpus)) if gpus else None
        needs = Needs(gpu=gpu, cpus=milli_cpus / 1000, memory_mib=memory_mib)
        queue.submit(needs, task.seconds, time_limit=limit(task.seconds))
    queue.run_until(math.inf)
    starts = [job.start_time for job in queue.jobs.values() if job.start_time is not None]
    if len(starts) != len(tasks):
        raise RuntimeError("A task never started.")
    return starts


def first_fit(hosts: Sequence[Size], tasks: Sequence[Task], *, skips: bool) -> list[float]:
    """When each task starts. Unless it `skips` them, a task that does not fit blocks all behind it."""
    free, starts, waiting = list(hosts), [math.inf] * len(tasks), list[int]()
    # The time, the task, and the host that it leaves or None as it arrives.
    events: list[tuple[float, int, int | None]] = [
        (task.submit_time, n, None) for n, task in enumerate(tasks)
    ]
    while events:
        now = events[0][0]
        while events and events[0][0] == now:
            _, number, place = heapq.heappop(events)
            if place is None:
                waiting.append(number)
            else:
                free[place] = free[place].plus(tasks[number].size, 1)
        too_large = set[Size]()
        for number in waiting:
            _, seconds, size = tasks[number]
            if size in too_large:
                continue
            if (place := next((n for n, room in enumerate(free) if room.holds(size)), None)) is not None:
                free[place], starts[number] = free[place].plus(size, -1), now
                heapq.heappush(events, (now + seconds, number, place))
            elif skips:
                too_large.add(size)
            else:
                break
        waiting = [number for number in waiting if starts[number] > now]
    return starts


def gpu_use(starts: Sequence[tuple[Task, float]], gpus: int) -> float:
    """The share of the GPUs that tasks hold, from the first arrival to the last."""
    first, last = starts[0][0].submit_time, starts[-1][0].submit_time
    held = sum(task.size.gpus * max(0, min(last, start + task.seconds) - start) for task, start in starts)
    return held / gpus / (last - first)


def _summary(waits: list[float]) -> list[str]:
    p99 = statistics.quantiles(waits, n=100, method="inclusive")[98]
    return [f"{hours:.2f}" for hours in (statistics.mean(waits), statistics.median(waits), p99)]


def _rows(path: Path) -> Iterator[dict[str, str]]:
    with path.open(newline="") as file:
        yield from csv.DictReader(file)


if __name__ == "__main__":
    main()
