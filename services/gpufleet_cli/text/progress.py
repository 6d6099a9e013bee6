"""Shows the progress of work on containers, on stderr."""

import shutil
import sys

import click

from gpufleet.common.v1.project_pb2 import Progress, Pull
from gpufleet_cli.output import remark
from gpufleet_rpc.errors import printable

_CLEAR_LINE = "\r\x1b[K"
_QUARTERS = 4


class Reporter:
    """Prints notes and the progress of pulls.

    A pull is one changing line on a terminal, and a few lines in a log.
    """

    def __init__(self) -> None:
        self._quarter_shown: dict[tuple[str, str], int] = {}
        self._is_line_open = False

    def report(self, progress: Progress) -> None:
        if progress.HasField("pull"):
            self._pull(progress.pull)
        elif progress.note:
            self.say(progress.note)

    def say(self, text: str) -> None:
        self.close()
        if text:
            remark(text)

    def close(self) -> None:
        if self._is_line_open:
            click.echo(_CLEAR_LINE, nl=False, err=True)
        self._is_line_open = False

    def _pull(self, pull: Pull) -> None:
        what, key = f"{pull.image} on {pull.instance}", (pull.image, pull.instance)
        size = f": {pull.done_bytes >> 20} of {pull.total_bytes >> 20} MiB" if pull.total_bytes else "."
        quarter = _QUARTERS * pull.done_bytes // (pull.total_bytes or 1)
        if pull.done:
            self.say(f"Pulled {what}.")
        elif sys.stderr.isatty():
            line = printable(f"Pulling {what}{size}")[1 - shutil.get_terminal_size().columns :]
            click.echo(_CLEAR_LINE + line, nl=False, err=True)
            self._is_line_open = True
        elif quarter > self._quarter_shown.get(key, -1):
            self._quarter_shown[key] = quarter
            self.say(f"Pulling {what}{size}")
