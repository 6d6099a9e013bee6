"""Writes data to stdout and messages for the user to stderr."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from gpufleet_rpc.errors import printable

if TYPE_CHECKING:
    from google.protobuf.message import Message

# The exit status after Ctrl-C, as a shell gives it.
INTERRUPTED = 130


def print_lines(lines: Iterable[str]) -> None:
    click.echo("\n".join(lines))


def remark(text: str) -> None:
    click.echo(printable(text), err=True)


def print_json(*, one_line: bool = False, **fields: "str | Message | Iterable[Message]") -> None:
    print_plain({name: _plain(value) for name, value in fields.items()}, one_line=one_line)


def print_message(message: "Message") -> None:
    print_plain(_plain(message))


def _plain(value: "str | Message | Iterable[Message]") -> object:
    if isinstance(value, str):
        return value
    from gpufleet_rpc.json_form import to_dict

    return list(map(to_dict, value)) if isinstance(value, Iterable) else to_dict(value)


def print_plain(value: object, *, one_line: bool = False) -> None:
    import json

    click.echo(json.dumps(value, indent=None if one_line else 2))
