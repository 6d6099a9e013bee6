"""What the hosts of one apply share, and how each one's turn ends."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from gpufleet.inventory.v1.inventory_service_pb2 import GetPublicKeysResponse
from gpufleet_cli.applying.roster import Roster
from gpufleet_cli.output import remark
from gpufleet_ssh.builds import Build
from gpufleet_ssh.connections import Connections


@dataclass(frozen=True)
class Work:
    roster: Roster
    connections: Connections
    keys: GetPublicKeysResponse
    build: Build
    wheels: Path | None
    # A key that the file spells out is never stored, so it is tried on the hosts that have left the file.
    inline_key: str | None = field(repr=False)
    # By boot id and folder, as two addresses may lead to one shim.
    turns: dict[tuple[str, str], asyncio.Lock] = field(default_factory=dict)
    # By boot id, as the shims of one kernel may be given their ports before any listens.
    ports: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))


@dataclass
class Outcome:
    host: str
    # One of added, upgraded, updated, repaired, unchanged, duplicate, removed and failed.
    result: str = ""
    instance: str = ""
    message: str = ""
    warnings: list[str] = field(default_factory=list)

    def progress(self, text: str) -> None:
        remark(f"{self.host}: {text}")

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            self.progress(f"warning: {text}")

    def end(self, result: str, message: str = "") -> None:
        self.result, self.message = result, message
        self.progress(f"{result}. {message}" if message else result)
