"""The shim's entry point."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from gpufleet_accelerators.detection import Detector
from gpufleet_accelerators.settings import Settings
from gpufleet_rpc import defaults, lifecycle, listening, server, state_files
from gpufleet_rpc.addresses import Address, UnixAddress
from gpufleet_shim import api
from gpufleet_shim.monitor import Monitor, Source


@dataclass(frozen=True)
class Config:
    settings: Settings
    # Beside the shim's own socket.
    listen: Address | None = None
    # None picks the interval by what a detection costs.
    refresh_seconds: float | None = None
    insecure: bool = False


@asynccontextmanager
async def running(config: Config, source: Source | None = None) -> AsyncIterator[Address]:
    """Yields where the shim listens: `config.listen`, or else its own socket."""
    state_dir = config.settings.state_dir
    addresses: list[Address] = [UnixAddress(state_dir / defaults.SHIM_SOCKET)]
    if config.listen and config.listen not in addresses:
        listening.check(config.listen, insecure=config.insecure)
        addresses.append(config.listen)
    refusal = f"Another shim is using {state_dir}. Stop it, or give this one its own --state-dir."
    with state_files.exclusive(state_dir / "shim.lock", refusal):
        monitor = Monitor(source or Detector(config.settings), config.settings, api.CAPABILITIES)
        async with (
            server.serving(
                "shim", api.services(monitor), api.guard, addresses, insecure=config.insecure
            ) as bound,
            lifecycle.in_background(monitor.keep_fresh(config.refresh_seconds)),
        ):
            yield bound[-1]
