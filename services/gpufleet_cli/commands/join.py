"""`gpufleet join`: a host's half of joining an inventory. The other half is `gpufleet host join`."""

from pathlib import Path
from typing import BinaryIO

import click

from gpufleet_cli import options
from gpufleet_cli.output import print_json, remark
from gpufleet_rpc.shim_identity import ShimIdentity


@click.group()
def join() -> None:
    """Get this host's shim a certificate, where there is no SSH.

    \b
    On the host:          gpufleet join request > request.pem
    By the inventory:     gpufleet host join HOST:7412 request.pem > reply.pem
    On the host:          gpufleet join complete reply.pem
                          gpufleet shim --listen 0.0.0.0:7412
    """


@join.command()
@options.output
@options.state_dir
def request(output: str, state_dir: Path) -> None:
    """Print a request for a certificate. The private key stays here."""
    from gpufleet_rpc import keys

    identity = ShimIdentity(state_dir)
    shim_id = identity.shim_id()
    pem = keys.certificate_request(keys.load_or_make(identity.tls.key), shim_id)
    if output == "json":
        print_json(shim_id=shim_id, certificate_request=pem)
    else:
        click.echo(pem, nl=False)


@join.command()
@click.argument("file", type=click.File("rb"))
@options.state_dir
def complete(file: BinaryIO, state_dir: Path) -> None:
    """Store what `gpufleet host join` printed. FILE may be `-`."""
    ShimIdentity(state_dir).complete_join(options.read_pem(file))
    remark("Joined. Run `gpufleet shim --listen 0.0.0.0:7412`, unless it is running with TLS already.")
