"""`gpufleet up`."""

import asyncio
from contextlib import AsyncExitStack

import click

from gpufleet.client import Client
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, Instance
from gpufleet_accelerators.settings import Settings
from gpufleet_cli import options, waiting
from gpufleet_cli.output import print_lines
from gpufleet_cli.text import fleet, layout
from gpufleet_rpc import defaults, lifecycle, logs
from gpufleet_rpc.addresses import Address, TcpAddress, UnixAddress

_FIRST_DETECTION_SECONDS = 35.0


@click.command()
@click.option("--demo", is_flag=True, help="Add simulated hosts, for as long as this runs.")
@options.listen(defaults.GATEWAY, what="Where the gateway listens.", tcp_only=True)
@options.server(any_port=True)
@options.listen(defaults.SHIM, "--shim-listen", "Where the shim listens.")
@options.database
@options.refresh
@options.allow_host
@options.insecure
@options.log_level("warning")
@options.detection
def up(
    settings: Settings,
    demo: bool,
    listen: TcpAddress,
    server: Address,
    shim_listen: Address,
    database: str | None,
    refresh: float | None,
    allow_host: tuple[str, ...],
    insecure: bool,
    log_level: str,
) -> None:
    """Run all three services, with this host added."""
    from gpufleet_cli import simulation
    from gpufleet_gateway import app as gateway
    from gpufleet_inventory import app as inventory
    from gpufleet_shim import app as shim

    async def start(stack: AsyncExitStack) -> None:
        enter, state_dir = stack.enter_async_context, settings.state_dir
        shim_address = await enter(shim.running(shim.Config(settings, shim_listen, refresh, insecure)))
        address = await enter(inventory.running(inventory.Config(state_dir, server, database, insecure)))
        web = await enter(gateway.running(gateway.Config(listen, address, allow_host, insecure)))
        token = (state_dir / defaults.ADMIN_TOKEN).read_text()
        client = stack.enter_context(Client(str(address), token=token))
        await asyncio.to_thread(simulation.remove_leftovers, client)
        own_socket = UnixAddress(state_dir / defaults.SHIM_SOCKET)
        this_host = await asyncio.to_thread(_add_once, client, own_socket)
        shown = [
            await waiting.until_status_is(client, this_host, INSTANCE_STATUS_ONLINE, _FIRST_DETECTION_SECONDS)
        ]
        if demo:
            shown += await enter(simulation.demo(client))
        where = [
            ("JSON", f"http://{web}/v1/instances"),
            ("Inventory", str(address)),
            ("Shim", str(shim_address)),
        ]
        hint = "Try `gpufleet fleet -v` and `gpufleet host show NAME` in another terminal. Ctrl-C stops."
        print_lines([*fleet.table(shown, verbose=True), "", *layout.labelled(where), "", hint])

    logs.configure(log_level)
    lifecycle.run(start)


def _add_once(client: Client, address: Address) -> Instance:
    known = (instance for instance in client.list_instances() if instance.address == str(address))
    return next(known, None) or client.add_instance(str(address))
