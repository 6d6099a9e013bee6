"""Makes `eval "$(gpufleet allocate)"` fail when the command does. `eval` takes no output for success."""

import contextlib
import sys
from collections.abc import Iterable, Iterator

import click


def asks_for_json(arguments: Iterable[str]) -> bool:
    """Judges arguments that may not parse."""
    return not {"json", "-ojson", "--output=json"}.isdisjoint(arguments)


@contextlib.contextmanager
def failing_eval(*, is_evaluated: bool) -> Iterator[None]:
    """Prints `false` if the block fails, and the output is shell text that goes to no terminal."""
    try:
        yield
    except click.exceptions.Exit:
        raise
    except BaseException:
        if is_evaluated and not sys.stdout.isatty():
            click.echo("false")
        raise
