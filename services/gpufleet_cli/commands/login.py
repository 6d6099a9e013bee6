"""`gpufleet login`, `logout` and `whoami`, which keep, forget and show who you are."""

import os
import sys

import click

from gpufleet import _login
from gpufleet._connection import Connection
from gpufleet._target import Target
from gpufleet.client import Client
from gpufleet.inventory.v1.user_service_pb2 import WhoAmIRequest, WhoAmIResponse
from gpufleet_cli import login_line, options
from gpufleet_cli.output import print_lines, print_message, print_plain, remark
from gpufleet_cli.text import users
from gpufleet_rpc import defaults
from gpufleet_rpc.addresses import parse_address
from gpufleet_rpc.tls import Trust

_TIMEOUT_SECONDS = 15.0


# A wrapped line may have a piece that starts with a dash, and click would quote it.
@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("words", metavar="[ADDRESS CODE]", nargs=-1, type=click.UNPROCESSED)
@click.option("--insecure", is_flag=True, help="Allow an inventory beyond loopback that has no TLS.")
@options.output
def login(words: tuple[str, ...], insecure: bool, output: str) -> None:
    """Log in with the line that your admin gave you.

    Without arguments it asks for the line, which keeps that out of your shell's history.
    """
    if not words and sys.stdin.isatty():
        words = (click.prompt("Paste your login line", hide_input=True, err=True),)
    given = login_line.read(words or [sys.stdin.read(login_line.MAX_LENGTH)], insecure=insecure)
    trust = Trust(defaults.state_dir(), insecure=given.insecure, pinned=given.authority.encode())
    connection = Connection(Target(parse_address(given.server), trust, given.token), _TIMEOUT_SECONDS)
    reply = connection.call(WhoAmIRequest(), WhoAmIResponse)
    _login.save(given)
    if output == "json":
        print_message(reply)
    else:
        print_lines([f"Logged in to {given.server} as {users.name(reply)}. Try `gpufleet fleet`."])
    for variable in ("GPUFLEET_SERVER", "GPUFLEET_TOKEN", "GPUFLEET_CA_CERT"):
        if os.environ.get(variable, "") not in ("", given.server):
            remark(f"Warning: {variable} is set, and wins over this login.")


@click.command()
@options.output
def logout(output: str) -> None:
    """Forget your login on this machine. Its token works until an admin revokes it."""
    was_logged_in = _login.delete()
    if output == "json":
        print_plain({})
    else:
        click.echo("Logged out." if was_logged_in else "You were not logged in.")


@click.command()
@options.output
@options.client
def whoami(client: Client, output: str) -> None:
    """Show who you are, your limits and what you hold."""
    reply = client.who_am_i()
    if output == "json":
        print_message(reply)
    else:
        print_lines(users.who_am_i(reply))
