"""`gpufleet token`, which creates, lists and revokes access tokens."""

from datetime import timedelta

import click

from gpufleet.client import Client
from gpufleet.inventory.v1.token_service_pb2 import RevokeTokenResponse, Role
from gpufleet_cli import login_line, options
from gpufleet_cli.output import print_json, print_lines, print_message, remark
from gpufleet_cli.text import layout, users, words
from gpufleet_rpc.addresses import Address


@click.group()
def token() -> None:
    """Make, list and revoke tokens."""


@token.command()
@click.argument("name", type=options.Text())
@click.option(
    "--role",
    type=click.Choice(["read", "join", "admin"]),
    help="What it may do: read facts, add a host, or everything. By default read.",
)
@click.option("--user", type=options.Text(), default="", help="Make it this user's, and print a login line.")
@options.token_lifetime
@options.login_address
@options.output
@options.client
def create(
    client: Client,
    name: str,
    role: str | None,
    user: str,
    expires: timedelta | None,
    address: Address | None,
    output: str,
) -> None:
    """Make a token and print it. It cannot be shown again."""
    if role and user:
        raise click.UsageError("A user's token has no other role. Leave out --role.")
    if address and not user:
        raise click.UsageError("--address is for a user's login line. Add --user, or leave it out.")
    role, destination = role or ("user" if user else "read"), user and login_line.destination(client, address)
    made, secret = client.create_token(
        name, role=Role.Value(f"ROLE_{role.upper()}"), user=user, lifetime=expires
    )
    line = login_line.write(destination, secret) if destination else ""
    if output == "json":
        print_json(token=made, secret=secret, login=line)
    else:
        click.echo(line or secret)
        remark(f"Made the {role} token {name}. Keep it now: the inventory stores only its hash.")
    if destination:
        login_line.warn_about(destination, address)


@token.command("list")
@options.output
@options.client
def list_(client: Client, output: str) -> None:
    """List the tokens, without their secrets."""
    tokens = list(client.list_tokens())
    if output == "json":
        print_json(tokens=tokens)
    else:
        rows = (
            [
                token.name,
                words.enum_word(token, "role"),
                f"{token.create_time.ToDatetime():%F}",
                token.user or words.NONE,
                users.expiry(token),
            ]
            for token in tokens
        )
        print_lines(layout.table(["NAME", "ROLE", "MADE", "USER", "EXPIRES"], rows))


@token.command()
@click.argument("name", type=options.Text())
@options.output
@options.client
def revoke(client: Client, name: str, output: str) -> None:
    """Stop accepting a token. Revoking `admin` writes a new admin.token."""
    client.revoke_token(name)
    if output == "json":
        print_message(RevokeTokenResponse())
    else:
        click.echo(f"Revoked {name}." + (" Its successor is in admin.token." if name == "admin" else ""))
