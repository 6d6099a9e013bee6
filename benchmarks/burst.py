"""Many allocations at once, beside the same ones in turn."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.harness import ANY_PORT, GPUFLEET, Bench, Result, wait_until
from benchmarks.large_fleet import free_port
from benchmarks.many_shims import Host
from gpufleet.client import Client
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE

HOSTS = 120
ALLOCATIONS = 100
ROUNDS = 3


def allocations(bench: Bench) -> Iterator[Result]:
    """Each takes a whole host. A refusal fails the run."""
    inventory = bench.start(GPUFLEET, "inventory", *ANY_PORT)
    arguments = map(str, (bench.folder, free_port(), 1, HOSTS + 1))
    shims = bench.start(sys.executable, "-m", "benchmarks.many_shims", *arguments, until="(serving)")
    processes = [psutil.Process(inventory.pid), psutil.Process(shims.pid)]

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    with Client(inventory.said, state_dir=bench.environment["GPUFLEET_STATE_DIR"]) as client:
        for host in map(Host, range(1, HOSTS + 1)):
            client.add_instance(f"unix:{bench.folder / host.name}/shim.sock", name=host.name)
        wait_until(lambda: all(host.status == INSTANCE_STATUS_ONLINE for host in client.list_instances()))

        def cost(callers: int) -> float:
            with ThreadPoolExecutor(callers) as pool:
                start = cpu_seconds()
                made = list(pool.map(client.allocate, ["8"] * ALLOCATIONS))
                spent = cpu_seconds() - start
            if len({allocation.instance for allocation in made}) != ALLOCATIONS:
                raise RuntimeError("Two allocations share a host.")
            for allocation in made:
                client.release(allocation.id)
            return spent

        cost(1)
        costs = [(cost(ALLOCATIONS), cost(1)) for _ in range(ROUNDS)]
    at_once, in_turn = (sum(side) / ROUNDS for side in zip(*costs, strict=True))
    yield Result("100 allocations at once, CPU", at_once, in_turn, "the same in turn", "s", 1.5)
