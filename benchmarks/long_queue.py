"""How soon the next job starts on a full fleet, with a long queue and with a short one."""

import itertools
import os
import shlex
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
from google.protobuf.duration_pb2 import Duration

from benchmarks.harness import ANY_PORT, GPUFLEET, Bench, Result, wait_until
from benchmarks.jobs import Stamps
from gpufleet.client import Client
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.job_pb2 import JOB_STATE_PENDING, JobSpec, Process
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE

HOSTS = 1000
FEW, MANY = 100, 100_000
ROUNDS = 15
OWNERS = ("ada", "ben", "cleo", "dev", "eva")
_HOUR = Duration(seconds=3600)
# The first two fit the one GPU that comes free. Their time limit lets them in before any reservation.
SHAPES = (
    JobSpec(gpu=GpuRequest(spec="1"), time_limit=_HOUR),
    JobSpec(gpu=GpuRequest(spec="1"), cpus=8, memory_mib=2**15, time_limit=_HOUR),
    JobSpec(gpu=GpuRequest(spec="H100:2"), time_limit=_HOUR),
    JobSpec(gpu=GpuRequest(spec="4"), cpus=32, memory_mib=2**18, time_limit=_HOUR),
    JobSpec(gpu=GpuRequest(spec="8")),
    JobSpec(gpu=GpuRequest(spec="8"), nodes=2, time_limit=_HOUR),
)
_HOLD = timedelta(days=1)
_CALLS_AT_ONCE = 50


def next_start(bench: Bench) -> Iterator[Result]:
    fleet = FullFleet(bench, HOSTS)
    fleet.fill_to(FEW, array_size=3)
    few = statistics.median(fleet.turnover_ms() for _ in range(ROUNDS))
    fleet.fill_to(MANY, array_size=1000)
    many = statistics.median(fleet.turnover_ms() for _ in range(ROUNDS))
    yield Result(f"From one job to the next, {MANY:,} waiting", many, few, f"{FEW} waiting", "ms", 3)


class FullFleet:
    """Hosts that could run the waiting jobs. One job runs, and allocations hold every other GPU."""

    def __init__(self, bench: Bench, size: int) -> None:
        inventory = bench.start(GPUFLEET, "inventory", *ANY_PORT)
        bench.environment["GPUFLEET_SERVER"] = inventory.said
        simulation = bench.start(GPUFLEET, "simulate", "--hosts", str(size), "--processes", until="(Ctrl-C)")
        self.inventory = psutil.Process(inventory.pid)
        self.client = bench.stack.enter_context(
            Client(inventory.said, state_dir=bench.environment["GPUFLEET_STATE_DIR"], token="", timeout=120)
        )
        # Taking a thousand hosts out one by one would only delay the end.
        bench.stack.callback(simulation.process.terminate)
        bench.stack.callback(inventory.kill)
        self._starts, self._ends = Stamps(bench.folder / "starts"), Stamps(bench.folder / "ends")
        # A job runs until this pipe is opened and closed.
        os.mkfifo(gate := bench.folder / "gate")
        self._gate = gate
        script = f"{self._starts.script}; timeout 900 cat {shlex.quote(str(gate))}; {self._ends.script}"
        self._process = Process(command=["sh", "-c", script], directory="/", environment={"PATH": os.defpath})
        self._kinds = itertools.cycle(itertools.product(SHAPES, OWNERS))
        self._waiting = 0
        self._hold_all_but_one_gpu()
        self._submit(SHAPES[0], OWNERS[0])
        self._starts.wait_for(1)
        bench.stack.callback(self._end_for_good)

    def fill_to(self, count: int, array_size: int) -> None:
        """Nine in ten come in arrays, and the rest one by one."""
        added = count - self._waiting
        arrays = [f"1-{array_size}"] * round(0.9 * added / array_size)
        arrays += [""] * (added - len(arrays) * array_size)
        work = [(*next(self._kinds), array) for array in arrays]
        with ThreadPoolExecutor(_CALLS_AT_ONCE) as pool:
            list(pool.map(lambda arguments: self._submit(*arguments), work))
        self._waiting = sum(job.state == JOB_STATE_PENDING for job in self.client.list_jobs())
        if self._waiting != count:
            raise RuntimeError(f"{self._waiting:,} jobs wait, and not {count:,}.")

    def turnover_ms(self) -> float:
        """Ends the job that runs. Another is submitted afterwards, so that as many wait as before."""
        wait_until(lambda: self.inventory.cpu_percent(0.2) <= 10)
        count = len(self._starts.read())
        self._gate.write_bytes(b"")
        delay = self._starts.wait_for(count + 1)[count] - self._ends.read()[count - 1]
        self._submit(SHAPES[count % 2], OWNERS[count % len(OWNERS)])
        return 1000 * delay

    def _hold_all_but_one_gpu(self) -> None:
        client = self.client
        wait_until(lambda: all(host.status == INSTANCE_STATUS_ONLINE for host in client.list_instances()))
        first, *others = (host.name for host in client.list_instances())
        client.allocate("7", instance=first, lifetime=_HOLD)
        with ThreadPoolExecutor(_CALLS_AT_ONCE) as pool:
            list(pool.map(lambda name: client.allocate("8", instance=name, lifetime=_HOLD), others))

    def _submit(self, shape: JobSpec, owner: str, array: str = "") -> None:
        spec = JobSpec(process=self._process, array=array)
        spec.MergeFrom(shape)
        self.client.submit_job(spec, owner=owner)

    def _end_for_good(self) -> None:
        """A job outlives its shim. The cordon keeps the next one from starting."""
        running = next(job for job in self.client.list_jobs() if job.instances)
        self.client.cordon(running.instances[0])
        self.client.cancel_jobs([running.id])
