"""`gpufleet events`, which lists and follows the fleet's history."""

import contextlib
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import click

from gpufleet.client import Client
from gpufleet.errors import TooManyRequestsError, UnavailableError
from gpufleet.inventory.v1.event_service_pb2 import Event
from gpufleet_cli import options
from gpufleet_cli.output import print_json, print_lines, remark
from gpufleet_cli.text import events as text

_RETRY_SECONDS = 1.0
_DEFAULT_LIMIT = 100


@click.command()
@click.option(
    "--host", type=options.InstanceName(), default="", help="Only this host, even if renamed or removed."
)
@click.option("--since", type=options.Duration(), help="Only the last while, such as 90m or 7d.")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(0, 10**9),
    metavar="N",
    help=f"Only the newest N. By default {_DEFAULT_LIMIT}, or all with --since or -o json.",
)
@click.option("-f", "--follow", is_flag=True, help="Keep showing new events, until Ctrl-C.")
@options.output
@options.client
def events(
    client: Client, host: str, since: timedelta | None, limit: int | None, follow: bool, output: str
) -> None:
    """Show what changed in the fleet, oldest first."""
    start = datetime.fromtimestamp(max(time.time() - since.total_seconds(), 0), UTC) if since else None
    has_default_limit = limit is None and not since and output == "text"
    listed = client.list_events(
        instance=host, since=start, limit=_DEFAULT_LIMIT if has_default_limit else limit
    )
    past = listed.events[::-1]
    if has_default_limit and listed.next_page_token:
        remark(f"These are the newest {_DEFAULT_LIMIT}. --since 7d shows more.")
    if follow:
        with contextlib.suppress(KeyboardInterrupt):
            _show_live(past, output)
            for batch in _watch(client, host, listed.resume_token):
                _show_live(batch, output)
    elif output == "json":
        print_json(events=past)
    else:
        print_lines(text.table(past) if past else ["No events."])


def _show_live(batch: list[Event], output: str) -> None:
    if batch and output == "json":
        print_json(events=batch, one_line=True)
    elif batch:
        print_lines(map(text.line, batch))


def _watch(client: Client, host: str, resume_token: str) -> Iterator[list[Event]]:
    """Yields batches of new events. It resumes after a restart of the inventory, without missing any."""
    is_connected = True
    while True:
        try:
            for step in client.watch_events(instance=host, resume_token=resume_token):
                if not is_connected:
                    remark("Connected again.")
                if step.gap:
                    remark("Some events are missing here: the inventory no longer has them.")
                is_connected, resume_token = True, step.resume_token
                yield list(step.events)
        except (UnavailableError, TooManyRequestsError) as error:
            if is_connected:
                remark(f"{error} Trying again.")
            is_connected = False
        time.sleep(_RETRY_SECONDS)
