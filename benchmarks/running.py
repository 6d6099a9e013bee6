"""Measures `gpufleet run` and `gpufleet logs` on a private engine."""

import importlib
import resource
import statistics
from collections.abc import Iterator
from typing import Any

import psutil

from benchmarks.harness import ANY_PORT, GPUFLEET, IMPORT_GRPC, Bench, Result, median_ms
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree

LOG_LINES = 50_000


def local_image(bench: Bench) -> Iterator[Result]:
    engine, image = _start_fleet(bench)
    ours, theirs, importing = median_ms(
        20,
        lambda: bench.run(GPUFLEET, "run", "--gpu", "1", image, "true"),
        lambda: bench.run(engine.client, "run", "--rm", "--gpus", "1", image, "true"),
        lambda: bench.run(*IMPORT_GRPC),
    )
    yield Result("gpufleet run, a local image", ours, theirs + 3 * importing, "docker run+3 imports", "ms", 1)


def long_log(bench: Bench) -> Iterator[Result]:
    """Counts the CPU of the CLI, the inventory and the shim together."""
    _, image = _start_fleet(bench)
    services = [child for child in psutil.Process().children() if GPUFLEET in child.cmdline()]

    def cpu_so_far() -> float:
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        return float(ended.ru_utime + ended.ru_stime + sum(sum(one.cpu_times()[:2]) for one in services))

    def cpu_of(*arguments: str) -> float:
        before = cpu_so_far()
        bench.run(GPUFLEET, *arguments)
        return cpu_so_far() - before

    printing = image, "seq", str(LOG_LINES)
    bench.run(GPUFLEET, "run", "-d", "-o", "json", "--name", "long", *printing)
    bench.run(GPUFLEET, "logs", "-f", "long")
    rounds = [(cpu_of("logs", "long"), cpu_of("run", *printing)) for _ in range(3)]
    logs, run = (statistics.median(column) for column in zip(*rounds, strict=True))
    yield Result(f"gpufleet logs of {LOG_LINES:,} lines, CPU", logs, run, "an attached run", "s", 3)


def _start_fleet(bench: Bench) -> tuple[Any, str]:
    """Starts an inventory and one host, and returns the host's engine and an image that it has."""
    # By name, as the tests are not typed.
    docker = importlib.import_module("tests.support.docker")
    tree, state_dir = Tree(bench.folder / "root"), bench.folder / "shim"
    tree.add_host("gpu-server")
    add_nvidia(tree)
    engine = bench.stack.enter_context(docker.private_engine())
    bench.environment |= engine.environment
    bench.inventory()
    where = ("--root", tree.root, "--state-dir", state_dir, "--docker-host", engine.url)
    bench.start(GPUFLEET, "shim", *ANY_PORT, *where)
    bench.run(GPUFLEET, "host", "add", f"unix:{state_dir}/shim.sock")
    return engine, docker.BUSYBOX
