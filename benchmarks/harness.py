"""Starts the real processes on loopback, and times things side by side."""

import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

GPUFLEET = str(Path(sys.executable).with_name("gpufleet"))
IMPORT_GRPC = (sys.executable, "-c", "import grpc")
ANY_PORT = ("--listen", "127.0.0.1:0")
_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Result:
    what: str
    measured: float
    baseline: float
    baseline_name: str
    unit: str
    # None for a figure that is only shown.
    target: float | None

    @property
    def ratio(self) -> float:
        return self.measured / self.baseline

    @property
    def is_missed(self) -> bool:
        return self.target is not None and self.ratio > self.target


class Started:
    def __init__(self, process: "subprocess.Popen[bytes]", log: Path, until: str) -> None:
        self.process = process
        self.pid = process.pid
        self.log = log
        # What the pattern's group matched: by default, where it listens.
        self.said = self.wait_for(until)

    def matches(self, pattern: str) -> list[str]:
        return re.findall(pattern, self.log.read_text())

    def wait_for(self, pattern: str, skip: int = 0) -> str:
        """What the pattern's group matches in the process's output, after `skip` earlier matches."""
        wait_until(lambda: len(self.matches(pattern)) > skip or self.process.poll() is not None)
        if not (later := self.matches(pattern)[skip:]):
            raise RuntimeError(f"{self.process.args!r} failed:\n{self.log.read_text()}")
        return later[0]

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Bench:
    """Everything that it starts is stopped when its stack unwinds."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder = folder
        self.stack = stack
        self._started = 0
        self.environment = {name: value for name, value in os.environ.items() if "GPUFLEET" not in name}
        self.environment |= {"GPUFLEET_STATE_DIR": str(folder / "state")}
        # As the CLI sets them, so that the bare programs run like the services.
        self.environment |= {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0"}

    def start(
        self,
        *command: str | Path,
        until: str = r'"address": "([^"]+)"',
        environment: dict[str, str] | None = None,
    ) -> Started:
        self._started += 1
        log = self.folder / f"{self._started}.log"
        with log.open("w") as file:
            process = subprocess.Popen(command, env=environment or self.environment, stdout=file, stderr=file)
        self.stack.callback(process.wait)
        self.stack.callback(process.terminate)
        return Started(process, log, until)

    def inventory(self) -> str:
        address = self.start(GPUFLEET, "inventory", *ANY_PORT).said
        self.environment["GPUFLEET_SERVER"] = address
        return address

    def run(self, *command: str | Path) -> None:
        done = subprocess.run(
            command, env=self.environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        if done.returncode:
            raise RuntimeError(f"{command!r} failed:\n{done.stderr.decode()}")


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)


def median_ms(rounds: int, *contenders: Callable[[], object]) -> list[float]:
    """The contenders take turns, so that a noisy moment hits them alike. The first round warms up."""
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for contender, times in zip(contenders, samples, strict=True):
            start = time.perf_counter()
            contender()
            times.append(1000 * (time.perf_counter() - start))
    return [statistics.median(times[1:]) for times in samples]
