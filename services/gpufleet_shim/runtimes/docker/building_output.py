"""Passes on what a build prints, and finds in it why the build failed."""

import asyncio
import re
from collections import deque
from collections.abc import Iterable, Mapping

from gpufleet.common.v1.project_pb2 import BuildOutput, Progress
from gpufleet_rpc.errors import printable
from gpufleet_rpc.progress import ProgressStream

_READ_BYTES = 2**15
_KEPT_LINES = 200
# Shorter values are too common in other words to be told by.
_SHORTEST_SECRET = 6
_MASK, _MOST_MASKS = "***", 1000
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_FAILED_STEP = re.compile(r"#\d+ (?=ERROR)")
_PRINTED = re.compile(r"#\d+ \d+\.\d+ (.*\S)")
# What an error of gRPC has room for, beside the sentence around them.
_STEP_LENGTH, _LINES_LENGTH, _VERDICT_LENGTH = 90, 240, 160


class Output:
    """The output of one build."""

    def __init__(self, service: str, secrets: Iterable[bytes], public_names: Mapping[str, str]) -> None:
        lines = (line.strip() for secret in secrets for line in secret.decode(errors="replace").splitlines())
        self._service, self._replacements = service, _masks(lines) | dict(public_names)
        self._last = deque[str](maxlen=_KEPT_LINES)

    async def relay(self, stream: asyncio.StreamReader, progress: ProgressStream[Progress]) -> None:
        rest = b""
        while data := await stream.read(_READ_BYTES):
            whole, _, rest = (rest + data).rpartition(b"\n")
            if not whole and len(rest) > _READ_BYTES:
                whole, rest = rest, b""
            self._tell(whole, progress)
            await progress.drain()
        self._tell(rest, progress)

    def failure(self, arguments: Iterable[str]) -> str:
        """The step, its last lines and the engine's verdict. Errors are logged, so arguments are masked."""
        masks = _masks(arguments)
        lines = [_replaced(line, masks) for line in self._last if line.strip()] or ["It printed nothing."]
        verdict = next((line for line in reversed(lines) if line.startswith("ERROR: ")), lines[-1])
        step = next((line for line in reversed(lines) if line.startswith(" > ")), "")
        failed = next((found[0] for line in lines if (found := _FAILED_STEP.match(line))), "none")
        printed = (_PRINTED.match(line) for line in lines if line.startswith(failed))
        tail = " | ".join(line[1] for line in printed if line)
        parts = [step.strip(" >:")[:_STEP_LENGTH], _end(tail, _LINES_LENGTH)]
        room = _STEP_LENGTH + _LINES_LENGTH + _VERDICT_LENGTH - sum(map(len, parts))
        return " | ".join(filter(None, [*parts, _end(verdict.removeprefix("ERROR: "), room)]))

    def _tell(self, data: bytes, progress: ProgressStream[Progress]) -> None:
        text = _replaced(_COLOURS.sub("", data.decode(errors="replace")), self._replacements)
        if lines := [printable(line.expandtabs()) for line in text.splitlines()]:
            self._last.extend(lines)
            progress.send(
                Progress(build_output=BuildOutput(service=self._service, text="\n".join([*lines, ""])))
            )


def _masks(values: Iterable[str]) -> dict[str, str]:
    longest = sorted(values, key=len, reverse=True)[:_MOST_MASKS]
    return {value: _MASK for value in longest if len(value) >= _SHORTEST_SECRET}


def _replaced(text: str, replacements: Mapping[str, str]) -> str:
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


def _end(text: str, length: int) -> str:
    return text if len(text) <= length else f"...{text[3 - length :]}"
