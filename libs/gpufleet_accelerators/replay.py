"""Replays a captured host. What its tools printed is data in the manifest, and nothing is run."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet_accelerators.children import Children, Output
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.settings import Settings
from gpufleet_accelerators.use.descriptors import Opening
from gpufleet_rpc.errors import FailedPreconditionError

MANIFEST = "gpufleet-capture.json"
FORMAT = 1
_AS_ASKED_EARLIER = {
    "nvidia-smi --query-compute-apps=gpu_uuid,pid,used_memory,process_name --format=csv": (
        "nvidia-smi --query-compute-apps=gpu_uuid,pid,process_name --format=csv"
    )
}


@dataclass
class Manifest:
    """Everything in a capture that is not a file's text, such as tools' output and the kernel log."""

    format: int = FORMAT
    gpufleet_version: str = ""
    architecture: str | None = None
    disk_mib: int | None = None
    tools: list[str] = field(default_factory=list)
    libraries: dict[str, str] = field(default_factory=dict)
    # The fields of an `Output`, by command line.
    outputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    denied: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    kernel_log: list[str] | None = None
    # Pids and descriptors, by each device node that was searched for to the end.
    openings: dict[str, list[list[int]]] = field(default_factory=dict)


def command_line(tool: str, arguments: Sequence[str]) -> str:
    return " ".join((tool, *arguments))


def open_machine(settings: Settings, children: Children) -> Machine:
    manifest = read_manifest(settings.root)
    return ReplayedMachine(settings, children, manifest) if manifest else Machine(settings, children)


def read_manifest(root: Path) -> Manifest | None:
    path = root / MANIFEST
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] > FORMAT:
            raise FailedPreconditionError(f"{root} was captured by a newer gpufleet. Upgrade to replay it.")
        manifest = Manifest(**fields)
        _check_types(manifest)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise FailedPreconditionError(f"{path} is damaged: {error}.") from None
    return manifest


def _check_types(manifest: Manifest) -> None:
    """Rejects wrong types now, since outside a vendor's probe they would crash detection."""
    InstanceInfo(architecture=manifest.architecture, disk_mib=manifest.disk_mib)
    if not all(isinstance(names, list) for names in (manifest.tools, manifest.denied, manifest.unreadable)):
        raise TypeError("tools, denied and unreadable must be lists")


class ReplayedMachine(Machine):
    """A `Machine` that answers from a capture."""

    def __init__(self, settings: Settings, children: Children, manifest: Manifest) -> None:
        super().__init__(settings, children)
        self._manifest = manifest

    def architecture(self) -> str | None:
        return self._manifest.architecture

    def disk_mib(self) -> int | None:
        return self._manifest.disk_mib

    def read(self, path: str) -> str | None:
        return None if path in self._manifest.unreadable else super().read(path)

    def find_library(self, library: str) -> str | None:
        return self._manifest.libraries.get(library)

    def is_denied(self, path: str, *, write: bool = False) -> bool:
        return path in self._manifest.denied

    def openings(self, nodes: tuple[str, ...]) -> list[Opening] | None:
        recorded = self._manifest.openings
        if not recorded.keys() >= set(nodes):
            return None
        return [(node, pid, descriptor) for node in nodes for pid, descriptor in recorded[node]]

    def kernel_log(self, pattern: re.Pattern[str]) -> list[str] | None:
        lines = self._manifest.kernel_log
        return None if lines is None else list(filter(pattern.search, lines))

    def _find_tool(self, tool: str) -> str | None:
        return tool if tool in self._manifest.tools else None

    def _run(self, tool: str, program: list[str], arguments: Sequence[str], user: str | None) -> Output:
        asked, outputs = command_line(tool, arguments), self._manifest.outputs
        recorded = outputs.get(asked) or outputs.get(_AS_ASKED_EARLIER.get(asked, ""))
        # An earlier release asked less. The tool then answers as one that does not know the option.
        return Output(**recorded) if recorded else Output(tool, 2, stderr="The capture has no such command.")
