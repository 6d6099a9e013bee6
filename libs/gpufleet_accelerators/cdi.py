"""NVIDIA's CDI specs, and whether they still fit the installed driver."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpufleet.common.v1.accelerator_pb2 import GpuDriver
from gpufleet.common.v1.problem_pb2 import SEVERITY_WARNING, Problem
from gpufleet_accelerators.files import Files
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.problems import excerpt

KIND = "nvidia.com/gpu"
SPEC_FOLDERS = ("/etc/cdi", "/var/run/cdi")
_COMMENT = re.compile(r"(?m)(?:^|[ \t])#.*")
# These keys mean one thing wherever they stand, so YAML and JSON need no parser, which the shim lacks.
_FIELD = re.compile(r"""(?<![\w./-])(kind|name|hostPath)["']?\s*:\s*["']?([^\s"',{}\[\]]+)""")
_LIBRARY = re.compile(r"(.+\.so\.)([0-9]+\.[0-9.]+)")
_DRIVER_VERSION = re.compile(r"\.so\.([0-9]{3,4}\.[0-9.]+)$")
_WSL_DRIVERS = "/usr/lib/wsl/drivers/"


@dataclass(frozen=True)
class Spec:
    """The parts of a CDI spec that are checked: its devices and the host files that it mounts."""

    path: str
    devices: frozenset[str]
    host_paths: tuple[str, ...]


def parse(path: str, text: str) -> Spec | None:
    """None unless it describes NVIDIA's GPUs."""
    fields: dict[str, list[str]] = defaultdict(list)
    for key, value in _FIELD.findall(_COMMENT.sub("", text).replace("\\/", "/")):
        fields[key] += [value] if value.isprintable() else []
    return (
        Spec(path, frozenset(fields["name"]), tuple(fields["hostPath"])) if KIND in fields["kind"] else None
    )


def specs_by_device(machine: Machine, folders: Sequence[str] = SPEC_FOLDERS) -> dict[str, list[Spec]]:
    """As in CDI, a later folder wins. A device that two specs of one folder define cannot be used."""
    found: dict[str, list[Spec]] = {}
    for folder in folders:
        in_folder: dict[str, list[Spec]] = defaultdict(list)
        for spec in _specs_in(machine, folder):
            for device in spec.devices:
                in_folder[device].append(spec)
        found |= in_folder
    return found


def _specs_in(machine: Machine, folder: str) -> Iterator[Spec]:
    # Read outside `machine`, so that other vendors' specs stay out of a capture.
    unrecorded = Files(machine.settings.root)
    for name in unrecorded.names(folder, r".*\.(yaml|json)"):
        path = posixpath.join(folder, name)
        is_nvidias = "nvidia.com" in (unrecorded.read(path) or "")
        if is_nvidias and (spec := parse(path, machine.read(path.lstrip("/")) or "")):
            yield spec


def stale(
    machine: Machine, specs: Mapping[str, list[Spec]], drivers: Iterable[GpuDriver]
) -> Iterator[Problem]:
    """A problem for each spec that was made for other libraries than the installed ones."""
    driver = next((installed.version for installed in drivers if installed.vendor == "nvidia"), "")
    for path, spec in sorted({spec.path: spec for group in specs.values() for spec in group}.items()):
        if fault := _fault(machine, spec, driver):
            yield Problem(
                code="cdi_spec_stale",
                severity=SEVERITY_WARNING,
                vendor="nvidia",
                message=f"{path} mounts {fault}{f' (the driver is {driver})' if driver else ''}.",
                cause="The CDI spec was made before an upgrade, so containers cannot get GPUs through it.",
                fix=f"Run `sudo nvidia-ctk cdi generate --output={path}`.",
            )


def _fault(machine: Machine, spec: Spec, driver: str) -> str | None:
    """What is stale in the spec, if anything.

    A missing file alone proves nothing: a shim in a container may not see the host's libraries.
    """
    missing = [path for path in spec.host_paths if not machine.exists(path.lstrip("/"))]
    gone = [path for path in missing if _was_replaced(machine, path)]
    versions = {match[1] for path in spec.host_paths if (match := _DRIVER_VERSION.search(path))}
    if versions and driver not in versions:
        is_seen = gone or _is_installed(machine, driver)
        are_missing = any(map(_DRIVER_VERSION.search, missing))
        if is_seen and are_missing:
            return f"{min(versions)} libraries that are gone"
        if is_seen or (driver and are_missing):
            return f"{min(versions)} libraries that belong to another driver"
    return f"{excerpt(gone[0])}, which is gone" if gone else None


def _was_replaced(machine: Machine, path: str) -> bool:
    """Whether another version has taken a missing file's place."""
    if path.startswith(_WSL_DRIVERS):
        # Each Windows driver has a folder of its own.
        return bool(machine.names(_WSL_DRIVERS.strip("/"), "nv.*"))
    folder, name = posixpath.split(path)
    library = _LIBRARY.fullmatch(name)
    return bool(library and machine.names(folder.lstrip("/"), rf"{re.escape(library[1])}[0-9]+\.[0-9.]+"))


def _is_installed(machine: Machine, driver: str) -> bool:
    return any(
        driver in machine.library_versions(library) for library in ("libcuda.so.1", "libnvidia-ml.so.1")
    )
