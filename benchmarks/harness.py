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
_PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class Result:
    what: str
    measured: float
    baseline: float
    baseline_name: str
    unit: str
    target: float

    @property
    def ratio(self) -> float:
        return self.measured / self.baseline


@dataclass(frozen=True)
class Started:
    pid: int
    # What the pattern's group matched: by default, where it listens.
    said: str


class Bench:
    """Everything that it starts is stopped when its stack unwinds."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder = folder
        self._stack = stack
        self._started = 0
        self.environment = {name: value for name, value in os.environ.items() if "GPUFLEET" not in name}
        self.environment |= {"GPUFLEET_STATE_DIR": str(folder / "state")}

    def start(self, *command: str | Path, until: str = r'"address": "([^"]+)"') -> Started:
        self._started += 1
        log = self.folder / f"{self._started}.log"
        with log.open("w") as file:
            process = subprocess.Popen(command, env=self.environment, stdout=file, stderr=file)
        self._stack.callback(process.wait)
        self._stack.callback(process.terminate)
        wait_until(lambda: bool(re.search(until, log.read_text())) or process.poll() is not None)
        if not (match := re.search(until, log.read_text())):
            raise RuntimeError(f"{command} failed:\n{log.read_text()}")
        return Started(process.pid, match[1])

    def inventory(self) -> str:
        address = self.start(GPUFLEET, "inventory", *ANY_PORT).said
        self.environment["GPUFLEET_SERVER"] = address
        return address

    def run(self, *command: str | Path) -> None:
        subprocess.run(command, env=self.environment, stdout=subprocess.DEVNULL, check=True)


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.1)


def median_ms(rounds: int, *contenders: Callable[[], object]) -> list[float]:
    """The contenders take turns, so that a noisy moment hits them alike. The first round warms up."""
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for contender, times in zip(contenders, samples, strict=True):
            start = time.perf_counter()
            contender()
            times.append(1000 * (time.perf_counter() - start))
    return [statistics.median(times[1:]) for times in samples]
