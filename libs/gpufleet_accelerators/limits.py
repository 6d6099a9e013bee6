"""Keeps a host's report small enough to send and store, whatever its tools print."""

from google.protobuf.message import Message

from gpufleet.common.v1.problem_pb2 import SEVERITY_WARNING, Problem
from gpufleet_accelerators.findings import Findings
from gpufleet_rpc.errors import printable

MAX_ACCELERATORS = 256
MAX_PROBLEMS = 256
MAX_HOLDERS = 16
MAX_NAME = 200
MAX_SENTENCE = 1000
_SENTENCES = ("message", "cause", "fix")


def cap_findings(findings: Findings) -> None:
    """The limits on accelerators and problems hold for each vendor."""
    findings.accelerators = list({device.id: device for device in findings.accelerators}.values())
    if len(findings.problems) > MAX_PROBLEMS:
        findings.problems.sort(key=lambda problem: -problem.severity)
        del findings.problems[MAX_PROBLEMS:]
    if len(findings.accelerators) > MAX_ACCELERATORS:
        findings.report(
            Problem(
                code="too_many_accelerators",
                severity=SEVERITY_WARNING,
                message=f"Only the first {MAX_ACCELERATORS} devices are listed.",
                cause="The vendor's tool reports more devices than a host can hold.",
                fix="Report a bug with the folder that `gpufleet capture` makes.",
            )
        )
        del findings.accelerators[MAX_ACCELERATORS:]


def cap_text(message: Message) -> None:
    """Shortens every string, and replaces what cannot be printed."""
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for child in value if field.is_repeated else [value]:
                cap_text(child)
        elif field.type == field.TYPE_STRING:
            length = MAX_SENTENCE if field.name in _SENTENCES else MAX_NAME
            if field.is_repeated:
                value[:] = [printable(text[:length]) for text in value]
            else:
                setattr(message, field.name, printable(value[:length]))
