"""`gpufleet shim`, `inventory` and `gateway`. Each imports only its own service."""

from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path

import click

import gpufleet
from gpufleet_accelerators.settings import Settings
from gpufleet_cli import options
from gpufleet_rpc import defaults, lifecycle, logs
from gpufleet_rpc.addresses import Address, TcpAddress


@click.command()
@options.listen(defaults.SHIM)
@options.refresh
@options.insecure
@options.log_level()
@options.detection
def shim(settings: Settings, listen: Address, refresh: float | None, insecure: bool, log_level: str) -> None:
    """Serve this host's facts."""
    from gpufleet_shim import app

    _serve("shim", app.running(app.Config(settings, listen, refresh, insecure)), log_level)


@click.command()
@options.listen(defaults.INVENTORY)
@options.database
@options.insecure
@options.log_level()
@options.state_dir
def inventory(listen: Address, database: str | None, insecure: bool, log_level: str, state_dir: Path) -> None:
    """Follow the shims, and store what they report."""
    from gpufleet_inventory import app

    _serve("inventory", app.running(app.Config(state_dir, listen, database, insecure)), log_level)


@click.command()
@options.listen(defaults.GATEWAY, tcp_only=True)
@options.server()
@options.allow_host
@options.insecure
@options.log_level()
@options.state_dir
def gateway(
    listen: TcpAddress,
    server: Address,
    allow_host: tuple[str, ...],
    insecure: bool,
    log_level: str,
    state_dir: Path,
) -> None:
    """Serve the inventory's API as JSON over HTTP."""
    from gpufleet_gateway import app

    _serve("gateway", app.running(app.Config(listen, server, allow_host, insecure)), log_level)


def _serve(name: str, service: AbstractAsyncContextManager[Address], log_level: str) -> None:
    logs.configure(log_level)
    log = logs.logger(name)

    async def start(stack: AsyncExitStack) -> None:
        address = await stack.enter_async_context(service)
        log.info("listening", address=str(address), version=gpufleet.__version__)

    lifecycle.run(start, fast_loop=name != "shim")
    log.info("stopped")
