"""A shim with eight GPUs: the cost of a call, and of standing by."""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
import psutil

from benchmarks.harness import ANY_PORT, GPUFLEET, Bench, Result, Started, median_ms
from gpufleet.shim.v1.instance_info_service_pb2 import GetInstanceInfoResponse
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree

CALLS = 5000
# Three detections at the default interval.
REST_SECONDS = 92


def call(bench: Bench) -> Iterator[Result]:
    shim, runs = _start_shim(bench, "--refresh", "3600")
    get = getter(shim)
    reply = get()
    if len(GetInstanceInfoResponse.FromString(reply).info.accelerators) != 8:
        raise RuntimeError("The shim does not report eight GPUs.")
    (bench.folder / "reply").write_bytes(reply)
    bare = bench.start(sys.executable, Path(__file__).with_name("bare_server.py"), bench.folder / "reply")
    runs_before = runs.read_text()
    measured, baseline = median_ms(CALLS, get, getter(bare))
    if runs.read_text() != runs_before:
        raise RuntimeError("A vendor's tool ran during the calls.")
    yield Result("GetInstanceInfo, 8 GPUs, no tool run", measured, baseline, "bare grpc.aio", "ms", 1.25)


def at_rest(bench: Bench) -> Iterator[Result]:
    shim, runs = _start_shim(bench)
    bench.inventory()
    bench.run(GPUFLEET, "host", "add", shim.said)
    idle = "import grpc, time; print('ready', flush=True); time.sleep(600)"
    baseline = psutil.Process(bench.start(sys.executable, "-c", idle, until="(ready)").pid)
    process = psutil.Process(shim.pid)
    runs_before, cpu_before = runs.read_text(), sum(process.cpu_times()[:4])
    time.sleep(REST_SECONDS)
    cpu = sum(process.cpu_times()[:4]) - cpu_before
    if runs.read_text() == runs_before:
        raise RuntimeError("No probe ran while the shim was measured.")
    memory = [measured.memory_info().rss / 2**20 for measured in (process, baseline)]
    yield Result("Shim at rest, memory", memory[0], memory[1], "import grpc", "MiB", 1.75)
    yield Result("Shim at rest, CPU with its probes", cpu, REST_SECONDS, "one core", "s", 0.005)


def _start_shim(bench: Bench, *flags: str) -> tuple[Started, Path]:
    """Returns the shim, and a file that grows whenever nvidia-smi runs."""
    tree, runs = Tree(bench.folder / "root"), bench.folder / "runs"
    tree.add_host("bench")
    add_nvidia(tree, count=8)
    real = (tree.root / "usr/bin/nvidia-smi").rename(bench.folder / "nvidia-smi")
    tree.add_tool("usr/bin/nvidia-smi", f'echo run >> "{runs}"; exec "{real}" "$@"')
    return bench.start(GPUFLEET, "shim", *ANY_PORT, "--root", tree.root, *flags), runs


def getter(server: Started) -> Callable[[], bytes]:
    channel = grpc.insecure_channel(server.said, [("grpc.enable_http_proxy", 0)])
    method: Any = channel.unary_unary("/gpufleet.shim.v1.InstanceInfoService/GetInstanceInfo")
    return lambda: bytes(method(b""))
