"""Formats the tables of `gpufleet drivers`."""

import textwrap
from collections.abc import Iterator, Sequence

from gpufleet.inventory.v1 import driver_service_pb2 as api
from gpufleet_cli.text import layout, words
from gpufleet_rpc.errors import printable

NAMES_SHOWN = 4
_LONGEST_REQUIREMENT = 100
_ANSWERS = {
    api.FIT_RUNS: "runs",
    api.FIT_MINOR_VERSION: "minor-version",
    api.FIT_FORWARD: "forward",
    api.FIT_CANNOT: "cannot",
}
_NOTES = {
    api.FIT_MINOR_VERSION: "minor-version: by minor-version compatibility, without newer features or PTX.",
    api.FIT_FORWARD: "forward: only with NVIDIA's forward-compatibility package, cuda-compat.",
}


def drift(groups: Sequence[api.DriverGroup]) -> Iterator[str]:
    if not groups:
        yield "No instance has a supported accelerator."
        return
    rows = [
        [
            group.fleet,
            group.vendor or words.NONE,
            group.model or (words.UNKNOWN if group.vendor else words.NONE),
            group.version or (words.UNKNOWN if group.vendor else words.NONE),
            group.cuda_version or (words.UNKNOWN if group.vendor == "nvidia" else words.NONE),
            str(group.host_count),
            _names(group),
        ]
        for group in groups
    ]
    yield from layout.table(["FLEET", "VENDOR", "MODEL", "DRIVER", "CUDA", "COUNT", "HOSTS"], rows)
    findings = sorted((finding for group in groups for finding in group.findings), key=lambda f: -f.severity)
    if findings:
        rows_of_findings = dict.fromkeys(
            (words.enum_word(f, "severity"), _names(f), f.message) for f in findings
        )
        yield from ("", *layout.table(["SEVERITY", "HOSTS", "FINDING"], rows_of_findings))


def fits(groups: Sequence[api.FitGroup]) -> Iterator[str]:
    if not groups:
        yield "There are no instances."
        return
    rows = [
        [
            _ANSWERS.get(group.fit, "unknown"),
            str(group.host_count),
            _names(group),
            group.model or words.NONE,
            group.reason,
            group.least_driver or words.NONE,
        ]
        for group in groups
    ]
    yield from layout.table(["ANSWER", "COUNT", "HOSTS", "MODEL", "WHY", "LEAST DRIVER"], rows)
    if notes := [note for fit, note in _NOTES.items() if any(group.fit == fit for group in groups)]:
        yield from ("", *notes)


def image(name: str, answer: api.CheckImageResponse) -> Iterator[str]:
    required = [textwrap.shorten(requirement, _LONGEST_REQUIREMENT) for requirement in answer.requirements]
    yield printable(f"{name}, as {answer.instance} has it, requires {' and '.join(required) or 'nothing'}.")
    yield from ("", *fits(answer.groups))


def _names(group: api.DriverGroup | api.DriverFinding | api.FitGroup) -> str:
    more = group.host_count - len(group.hosts)
    return ", ".join(group.hosts) + (f" and {more} more" if more else "")
