"""How fast one host starts plain processes, beside a real Slurm."""

import shlex
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import ANY_PORT, GPUFLEET, Bench, Result, wait_until
from benchmarks.slurm import Slurm
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree

GPUS = 8
TINY_JOBS = 200
ARRAY_ROUNDS = 3
START_ROUNDS = 11


class Stamps:
    """A file to which jobs add the time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.script = f"date +%s.%N >> {shlex.quote(str(path))}"
        self.clear()

    def clear(self) -> None:
        self._path.write_text("")

    def read(self) -> list[float]:
        return list(map(float, self._path.read_text().split()))

    def wait_for(self, count: int) -> list[float]:
        wait_until(lambda: len(self.read()) >= count)
        return self.read()


def tiny_jobs(bench: Bench) -> Iterator[Result]:
    slurm, stamps, array = Slurm(bench, GPUS), Stamps(bench.folder / "stamps"), ("--array", f"1-{TINY_JOBS}")
    start_host(bench)

    def ours() -> None:
        submit(bench, stamps.script, *array)
        bench.run(GPUFLEET, "wait", "tiny")

    def theirs() -> None:
        slurm.sbatch(stamps.script, *array)
        # `sbatch --wait` looks ever less often, and asking `squeue` all along would slow Slurm down.
        stamps.wait_for(TINY_JOBS)
        slurm.wait_until_idle()

    def seconds(run_all: Callable[[], None]) -> float:
        stamps.clear()
        start = time.monotonic()
        run_all()
        if len(stamps.read()) != TINY_JOBS:
            raise RuntimeError("Not every job ran once.")
        return time.monotonic() - start

    rounds = [(seconds(ours), seconds(theirs)) for _ in range(ARRAY_ROUNDS)]
    measured, baseline = (statistics.median(column) for column in zip(*rounds, strict=True))
    yield Result(f"{TINY_JOBS} tiny jobs on {GPUS} GPUs", measured, baseline, "a tuned Slurm", "s", 1 / 3)


def first_start(bench: Bench) -> Iterator[Result]:
    slurm, stamps = Slurm(bench, GPUS), Stamps(bench.folder / "stamps")
    start_host(bench)

    def delay_ms(submit_script: Callable[[str], None], round_number: int) -> float:
        # The last job is over by then, and the rounds meet Slurm at every point of its cycle of a second.
        time.sleep(1 + round_number / START_ROUNDS)
        stamps.clear()
        start = time.time()
        submit_script(stamps.script)
        return 1000 * (stamps.wait_for(1)[0] - start)

    contenders = (lambda script: submit(bench, script), slurm.sbatch)
    rounds = [[delay_ms(one, number) for one in contenders] for number in range(START_ROUNDS + 1)]
    # The first round warms up.
    measured, baseline = (statistics.median(column) for column in zip(*rounds[1:], strict=True))
    yield Result("From submit to the job's start", measured, baseline, "a tuned sbatch", "ms", 1)


def start_host(bench: Bench) -> None:
    """Starts an inventory, and one host that runs plain processes."""
    tree, state_dir = Tree(bench.folder / "root"), bench.folder / "shim"
    tree.add_host("gpu-server")
    add_nvidia(tree, count=GPUS)
    bench.inventory()
    bench.start(GPUFLEET, "shim", *ANY_PORT, "--root", tree.root, "--state-dir", state_dir, "--processes")
    bench.run(GPUFLEET, "host", "add", f"unix:{state_dir}/shim.sock")


def submit(bench: Bench, script: str, *flags: str) -> None:
    bench.run(GPUFLEET, "submit", "--name", "tiny", "--gpu", "1", *flags, "--", "sh", "-c", script)
