"""Measures `gpufleet cp` and `gpufleet forward` beside a bare relay, and their memory as the size grows."""

import functools
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
import psutil
from google.protobuf.duration_pb2 import Duration

from benchmarks import bare_relay
from benchmarks.harness import ANY_PORT, GPUFLEET, IMPORT_GRPC, Bench, Result, median_ms, wait_until
from gpufleet.client import Client
from gpufleet.common.v1.job_pb2 import JOB_STATE_RUNNING, JobSpec, Process
from gpufleet_rpc.streams import CHUNK_BYTES
from gpufleet_sim.tree import Tree

SIZE = 256 * 2**20
ROUNDS = 5
LARGER = 4
# The job. A connection names how many bytes it wants, and is told how many it has sent.
_SERVER = """
import socket
listener, chunk = socket.create_server(("127.0.0.1", 0)), bytearray(2**19)
print(listener.getsockname()[1], file=open("port", "w"), flush=True)
while True:
    with listener.accept()[0] as connection:
        for _ in range(int(connection.recv(16, socket.MSG_WAITALL)) // len(chunk)):
            connection.sendall(chunk)
        connection.sendall(b"%16d" % sum(iter(lambda: connection.recv_into(chunk), 0)))
"""


class _Fleet:
    """An inventory, a shim, a plain job, and a `gpufleet forward` to the job's port."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self._here, self._there = bench, bench.folder / "here", bench.folder / "there"
        tree, state_dir = Tree(bench.folder / "root"), bench.folder / "shim"
        tree.add_host("gpu-server")
        self.inventory = bench.start(GPUFLEET, "inventory", *ANY_PORT)
        bench.environment["GPUFLEET_SERVER"] = self.inventory.said
        where = ("--root", tree.root, "--state-dir", state_dir)
        self.shim = bench.start(GPUFLEET, "shim", *ANY_PORT, *where, "--processes")
        bench.run(GPUFLEET, "host", "add", f"unix:{state_dir}/shim.sock")
        self.client = bench.stack.enter_context(Client(self.inventory.said, state_dir=bench.folder / "state"))
        for folder in (self._here, self._there):
            folder.mkdir()
        process = Process(command=[sys.executable, "-c", _SERVER], directory=str(self._there))
        # A job outlives a benchmark that is killed.
        self.job = self.client.submit_job(JobSpec(process=process, time_limit=Duration(seconds=1800)))[0].id
        bench.stack.callback(self.client.wait_jobs, [self.job])
        bench.stack.callback(self.client.cancel_jobs, [self.job])
        port = self._there / "port"
        wait_until(lambda: self.client.get_job(self.job).state == JOB_STATE_RUNNING and port.exists())
        wait_until(lambda: bool(port.read_text()))
        ports = f"0:{port.read_text().strip()}"
        self.forward = bench.start(GPUFLEET, "forward", self.job, ports, until=r"localhost:(\d+)")

    def source(self, size: int) -> Path:
        if not (path := self._bench.folder / f"source-{size}").exists():
            with path.open("wb") as file:
                file.writelines([os.urandom(2**20)] * (size // 2**20))
        return path

    def copy_out(self, size: int) -> None:
        self.client.copy_from(self.job, str(self.source(size)), self._here / "copy")
        self._check_and_remove(self._here / "copy", size)

    def copy_in(self, size: int) -> None:
        self.client.copy_to(self.source(size), self.job, "copy")
        self._check_and_remove(self._there / "copy", size)

    def command_out(self, size: int) -> None:
        self._bench.run(GPUFLEET, "cp", f"{self.job}:{self.source(size)}", self._here / "copy")
        self._check_and_remove(self._here / "copy", size)

    def command_in(self, size: int) -> None:
        self._bench.run(GPUFLEET, "cp", self.source(size), f"{self.job}:copy")
        self._check_and_remove(self._there / "copy", size)

    def through_port(self, down: int = 0, up: int = 0) -> None:
        chunk = bytearray(CHUNK_BYTES)
        with socket.create_connection(("127.0.0.1", int(self.forward.said))) as connection:
            connection.sendall(b"%16d" % down)
            for _ in range(up // len(chunk)):
                connection.sendall(chunk)
            connection.shutdown(socket.SHUT_WR)
            left = down
            while left and (count := connection.recv_into(chunk, min(left, len(chunk)))):
                left -= count
            assert (left, int(connection.recv(16, socket.MSG_WAITALL))) == (0, up)

    def _check_and_remove(self, copy: Path, size: int) -> None:
        assert copy.stat().st_size == size
        copy.unlink()


def speed(bench: Bench) -> Iterator[Result]:
    fleet = _Fleet(bench)
    far = bench.start(sys.executable, bare_relay.__file__).said
    channel: Any = grpc.insecure_channel(bench.start(sys.executable, bare_relay.__file__, far).said)
    bench.stack.enter_context(channel)
    count = SIZE // CHUNK_BYTES

    def bare_down() -> None:
        assert sum(map(len, channel.unary_stream(f"/{bare_relay.SERVICE}/Down")(b"%d" % count))) == SIZE

    def bare_up() -> None:
        assert (
            int(channel.stream_unary(f"/{bare_relay.SERVICE}/Up")(iter([bytes(CHUNK_BYTES)] * count))) == SIZE
        )

    down, up, copy_out, copy_in, port_down, port_up, command_out, command_in, importing = median_ms(
        ROUNDS,
        bare_down,
        bare_up,
        lambda: fleet.copy_out(SIZE),
        lambda: fleet.copy_in(SIZE),
        lambda: fleet.through_port(down=SIZE),
        lambda: fleet.through_port(up=SIZE),
        lambda: fleet.command_out(SIZE),
        lambda: fleet.command_in(SIZE),
        lambda: bench.run(*IMPORT_GRPC),
    )
    for what, ours, bare in (
        ("copy_from of 256 MiB", copy_out, down),
        ("copy_to of 256 MiB", copy_in, up),
        ("gpufleet forward, 256 MiB from a job", port_down, down),
        ("gpufleet forward, 256 MiB to a job", port_up, up),
    ):
        yield Result(what, ours, bare, "a bare relay", "ms", 2)
    # A bare client that was a command would have to start too.
    yield Result("gpufleet cp, 256 MiB from a job", command_out, down + importing, "relay+1 import", "ms", 2)
    yield Result("gpufleet cp, 256 MiB to a job", command_in, up + importing, "relay+1 import", "ms", 2)
    yield from _memory(fleet)


def _memory(fleet: _Fleet) -> Iterator[Result]:
    def move(size: int) -> None:
        fleet.command_out(size)
        fleet.command_in(size)
        fleet.through_port(down=size)
        fleet.through_port(up=size)

    small, large = (_peaks(fleet, functools.partial(move, size)) for size in (SIZE, LARGER * SIZE))
    for name in small:
        yield Result(f"peak memory at 1 GiB, {name}", large[name], small[name], "at 256 MiB", "MiB", 1.25)


def _peaks(fleet: _Fleet, work: Callable[[], None]) -> dict[str, float]:
    """Samples the kernel's mark of each process's most resident memory, after resetting those that run."""
    lasting = {"inventory": fleet.inventory.pid, "shim": fleet.shim.pid, "forward": fleet.forward.pid}
    for pid in lasting.values():
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    peaks, is_done = {"cp": 0.0, "the shim's child": 0.0}, threading.Event()

    def sample() -> None:
        while not is_done.wait(0.02):
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error, OSError, StopIteration):
                    words = child.cmdline()
                    name = "cp" if "cp" in words else "the shim's child" * ("transfer_child" in str(words))
                    if name:
                        peaks[name] = max(peaks[name], _peak_mib(child.pid))

    (sampler := threading.Thread(target=sample)).start()
    try:
        work()
    finally:
        is_done.set()
        sampler.join()
    return peaks | {name: _peak_mib(pid) for name, pid in lasting.items()}


def _peak_mib(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM:"))
