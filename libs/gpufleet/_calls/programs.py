"""The client's calls that talk to a program in running work."""

import contextlib
from collections.abc import Generator, Iterable
from typing import Any

from gpufleet._calls.base import Calls
from gpufleet._connection import must_be_iterated
from gpufleet.common.v1.terminal_pb2 import Command, ProgramInput, ProgramOutput
from gpufleet.inventory.v1 import exec_service_pb2 as api


class ProgramCalls(Calls):
    """The part of `Client` that is about the input and the output of programs."""

    def exec_command(
        self, target: str, command: Command, input: Iterable[ProgramInput] = (), *, node: int = 0
    ) -> Generator[ProgramOutput, None, None]:
        """Runs a command in a job or a container, and yields its output and then its exit status.

        `input` is read in another thread. With `stdin_open` it must finish with `end`. Closing the result
        hangs up on the command.
        """
        first = api.ExecRequest(target=target, node=node, command=command)
        return must_be_iterated("exec_command", self._talk(first, input, api.ExecResponse))

    def attach(
        self, target: str, input: Iterable[ProgramInput] = (), *, instance: str = ""
    ) -> Generator[ProgramOutput, None, None]:
        """The same for the program of interactive work that has started. A hang-up stops that work."""
        first = api.AttachRequest(target=target, instance=instance)
        return must_be_iterated("attach", self._talk(first, input, api.AttachResponse))

    def _talk(
        self, first: Any, input: Iterable[ProgramInput], reply_type: type[Any]
    ) -> Generator[ProgramOutput, None, None]:
        later = (type(first)(input=piece) for piece in input)
        with contextlib.closing(self._connection.converse(first, later, reply_type)) as replies:
            yield from (reply.output for reply in replies)
