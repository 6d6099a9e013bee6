"""Finds the cgroup hierarchies that are mounted, and the place for jobs in each."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gpufleet_shim.runtimes.process import members

# What stands for the one hierarchy of cgroup v2 among the names of v1's controllers.
UNIFIED = ""
SYSTEMD = "name=systemd"


@dataclass(frozen=True)
class Hierarchy:
    """One tree of cgroups."""

    controllers: frozenset[str]
    # The shim's own cgroup.
    own: Path
    # The nearest cgroup at or above that one which belongs to no unit or slice of systemd. Limits that
    # something else has put on the shim, such as a container's, so hold for its jobs too.
    base: Path

    @property
    def is_unified(self) -> bool:
        return UNIFIED in self.controllers

    @property
    def parent(self) -> Path:
        """The parent of all jobs, which every shim of the machine shares."""
        return self.base / "gpufleet"


def find() -> list[Hierarchy]:
    memberships, mounts = (
        os.fsdecode(members.read(f"/proc/self/{name}")) for name in ("cgroup", "mountinfo")
    )
    return parse(memberships, mounts, has_systemd=Path("/run/systemd/system").is_dir())


def parse(memberships: str, mounts: str, *, has_systemd: bool) -> list[Hierarchy]:
    found = []
    for names, path in re.findall(r"^\d+:([^:\n]*):(/.*)$", memberships, re.MULTILINE):
        controllers, own = frozenset(names.split(",")), PurePosixPath(path)
        for root, mount_point in _mounts_of(controllers, mounts):
            if own.is_relative_to(root) and ".." not in own.parts:
                parts = own.relative_to(root).parts
                base = _above_units(parts) if has_systemd else parts
                found.append(Hierarchy(controllers, Path(mount_point, *parts), Path(mount_point, *base)))
                break
    return found


def _mounts_of(controllers: frozenset[str], mounts: str) -> list[tuple[str, str]]:
    """The latest first, as it may hide an earlier one."""
    pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    return [
        (_unescaped(root), _unescaped(mount_point))
        for root, mount_point, kind, options in reversed(re.findall(pattern, mounts, re.MULTILINE))
        if controllers <= ({UNIFIED} if kind == "cgroup2" else set(options.split(",")))
    ]


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-3][0-7]{2})", lambda match: chr(int(match[1], 8)), path)


def _above_units(parts: tuple[str, ...]) -> tuple[str, ...]:
    units = [index for index, part in enumerate(parts) if part.endswith((".service", ".scope"))]
    parts = parts[: units[-1]] if units else parts
    while parts and (parts[-1].endswith(".slice") or parts[-1].startswith("user@")):
        parts = parts[:-1]
    return parts
