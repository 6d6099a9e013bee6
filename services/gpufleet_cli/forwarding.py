"""Forwards ports for a person: it prints their addresses, and says why a connection fails."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator

from gpufleet.client import Client
from gpufleet.errors import GpufleetError
from gpufleet_cli.output import remark

# A browser tries again and again.
_REPEAT_SECONDS = 10
_RETRY_SECONDS = 2


class Warnings:
    """Prints a warning, unless it has just done so."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._told: dict[str, float] = {}

    def __call__(self, text: str) -> None:
        with self._lock:
            now = time.monotonic()
            self._told = {told: then for told, then in self._told.items() if now - then < _REPEAT_SECONDS}
            if text not in self._told:
                self._told[text] = now
                remark(f"Warning: {text}")


def address_lines(ports: Iterable[tuple[int, int]], name: str) -> list[str]:
    return [f"Forwarding http://localhost:{local} to port {remote} of {name}." for local, remote in ports]


@contextlib.contextmanager
def forwarding(client: Client, target: str, ports: Iterable[tuple[int, int]]) -> Iterator[None]:
    """Forwards while the block runs, also to a job that has yet to start. It prints to standard error."""
    is_over = threading.Event()

    def keep_watching() -> None:
        # A watch keeps the inventory's connection to the host open. `ValueError` is for a closed client.
        while not is_over.wait(_RETRY_SECONDS):
            with contextlib.suppress(GpufleetError, ValueError):
                list(forwarded.watch())

    with client.forward(target, ports, on_warning=Warnings()) as forwarded:
        for line in address_lines(forwarded.ports, target):
            remark(line)
        threading.Thread(target=keep_watching, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
