"""Asks a vendor's tool for its devices, and tells what went wrong."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.problem_pb2 import Problem
from gpufleet_accelerators import problems, values
from gpufleet_accelerators.children import Output
from gpufleet_accelerators.limits import MAX_ACCELERATORS
from gpufleet_accelerators.machine import Machine

# One more than a host may report, so that exceeding the limit is noticed.
MAX_ROWS = MAX_ACCELERATORS + 1
_DENIED = re.compile(r"(?i)permission (?:denied|needed)|required groups")
_NO_DEVICES = re.compile(
    r"(?i)not (?:loaded|initiali[sz]ed)|\bno\b[\w ]{0,30}\b(?:devices?|chips|driver|AIPs?)\b"
)
_TIME = re.compile(r"[0-9]{4}[-/]\w{2,3}[-/][0-9]{2}|(?<![0-9:])[0-9]{1,2}:[0-9]{2}:[0-9]{2}(?:[.,][0-9]+)?")


@dataclass(frozen=True)
class Listing:
    """The devices that a tool listed."""

    accelerators: list[Accelerator]
    driver_version: str | None = None
    is_cut_short: bool = False


@dataclass(frozen=True)
class Answer:
    """A tool's output, and the devices parsed from it."""

    output: Output
    # None if the output cannot be read.
    listing: Listing | None

    @property
    def is_denied(self) -> bool:
        return not self.output.timed_out and bool(_DENIED.search(self._complaint))

    @property
    def finds_no_devices(self) -> bool:
        """Whether the tool says, in its way, that there is no driver or no device."""
        if self.listing:
            return not self.listing.accelerators
        return not self.output.timed_out and bool(_NO_DEVICES.search(self._complaint))

    def failure(self, expected: int) -> Problem | None:
        """`expected` is how many devices the kernel shows."""
        if self.output.status == 0 and self.listing:
            if self.listing.is_cut_short or len(self.listing.accelerators) < expected:
                return problems.probe_failed(Output(self.output.tool), "did not list every device")
            return None
        return problems.probe_failed(dataclasses.replace(self.output, stdout="", stderr=self._complaint))

    @property
    def _complaint(self) -> str:
        """The tool's words without readings or times, which would change a problem on every pass."""
        stdout = self.output.stdout[: 2**14]
        if start := values.JSON_START.search(stdout):
            error = values.dig(next(values.json_documents(stdout), None), "error")
            stdout = stdout[: start.start()] + (values.text(error) or "")
        elif self.listing:
            stdout = ""
        words = f"{stdout}\n{self.output.stderr[-(2**14) :]}".strip()
        if "Traceback (most recent call last)" in words:
            words = "\n".join(re.findall(r"(?m)^[\w.]*(?:Error|Exception)\b.*", words)[-1:]) or words
        return _TIME.sub("", words)


@dataclass(frozen=True)
class Tool:
    """A vendor's command-line tool: how to run it and how to parse its output."""

    name: str
    # Each is tried only if the tool refused the one before, as an older release does.
    command_lines: Sequence[Sequence[str]]
    parse: Callable[[str], Listing | None]
    # For when it is missing: what stays unknown, and how to install it.
    unknown: str
    install: str

    def ask(self, machine: Machine, user: str | None = None) -> Answer | None:
        """None if the host does not have the tool."""
        answer = None
        for arguments in self.command_lines:
            output = machine.run(self.name, *arguments, user=user)
            if output is None:
                break
            answer = Answer(output, self.parse(output.stdout))
            if answer.listing or output.status is None or answer.is_denied or answer.finds_no_devices:
                break
        return answer
