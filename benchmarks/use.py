"""How soon the fleet shows a process that nobody announced."""

import functools
import time
from collections.abc import Iterator

from benchmarks.harness import ANY_PORT, GPUFLEET, Bench, Result, wait_until
from gpufleet.client import Client
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree

PROMISED_SECONDS = 5
# The first finds the shim at rest, and the others at each point of its follow-up readings.
PAUSES = (0, 0, 0.5, 1, 1.5, 2)


def new_process(bench: Bench) -> Iterator[Result]:
    tree = Tree(bench.folder / "root")
    tree.add_host("bench")
    # The tool's answers are made first, as adding the cards again would replace their nodes.
    tool, tools = tree.root / "usr/bin/nvidia-smi", []
    for count in reversed(range(len(PAUSES) + 1)):
        add_nvidia(tree, count=8, busy=range(count))
        tools.append(tool.read_text())
    shim = bench.start(GPUFLEET, "shim", *ANY_PORT, "--root", tree.root, "--refresh", "3600")
    client = bench.stack.enter_context(Client(bench.inventory()))
    bench.run(GPUFLEET, "host", "add", shim.said)

    def is_shown(gpu: int) -> bool:
        return bool(client.get_instance("bench").usage.accelerators[gpu].holders)

    delays = []
    for gpu, pause in enumerate(PAUSES):
        time.sleep(pause)
        if is_shown(gpu):
            raise RuntimeError("The GPU was in use before its process started.")
        start = time.monotonic()
        tree.add_tool("usr/bin/nvidia-smi", tools[-2 - gpu])
        bench.stack.enter_context((tree.root / f"dev/nvidia{gpu}").open())
        wait_until(functools.partial(is_shown, gpu))
        delays.append(time.monotonic() - start)
    yield Result("A new process in the fleet, at worst", max(delays), PROMISED_SECONDS, "the promise", "s", 1)
