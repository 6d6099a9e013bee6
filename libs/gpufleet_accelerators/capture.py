"""Saves what detection reads on a host, as a folder that `--root` replays."""

import dataclasses
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import gpufleet
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet_accelerators import replay
from gpufleet_accelerators.children import Children, Output
from gpufleet_accelerators.detection import Detector, Snapshot
from gpufleet_accelerators.files import Files
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.scrubbing import Scrubber
from gpufleet_accelerators.settings import Settings
from gpufleet_accelerators.use.descriptors import Opening
from gpufleet_rpc.errors import FailedPreconditionError


def capture(settings: Settings, folder: Path) -> Snapshot:
    """Saves a capture in the folder, and returns the snapshot that replaying it gives."""
    if replay.read_manifest(settings.root):
        raise FailedPreconditionError(f"{settings.root} is a capture already.")
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise FailedPreconditionError(f"{folder} is in the way. Name a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        detector = Detector(settings)
        recorder = _Recorder(settings, detector.children)
        _save(recorder, detector.inspect(recorder).info, folder)
    except OSError as error:
        raise FailedPreconditionError(f"Cannot write to {folder}: {error.strerror}.") from None
    return Detector(dataclasses.replace(settings, root=folder)).detect()


class _Recorder(Machine):
    def __init__(self, settings: Settings, children: Children) -> None:
        super().__init__(settings, children)
        # The folders that are searched for tools say more about the user than about the host.
        self._unrecorded = Machine(settings, children)
        self.manifest = replay.Manifest(
            gpufleet_version=gpufleet.__version__,
            architecture=self._unrecorded.architecture(),
            disk_mib=self._unrecorded.disk_mib(),
        )
        self.paths: set[str] = set()
        self.texts: dict[str, str] = {}
        self.users: set[str] = set()

    def locate(self, path: str) -> str:
        self.paths.add(path)
        return super().locate(path)

    def link_name(self, path: str) -> str | None:
        self.paths.add(path)
        return super().link_name(path)

    def names(self, path: str, pattern: str = ".*") -> list[str]:
        names = super().names(path, pattern)
        self.paths.update(f"{path}/{name}" for name in names)
        return names

    def read(self, path: str) -> str | None:
        if (text := super().read(path)) is not None:
            self.texts[path] = text
        elif self.exists(path):
            self.manifest.unreadable.append(path)
        return text

    def is_denied(self, path: str, *, write: bool = False) -> bool:
        if denied := super().is_denied(path, write=write):
            self.manifest.denied.append(path)
        return denied

    def openings(self, nodes: tuple[str, ...]) -> list[Opening] | None:
        if (found := self._unrecorded.openings(nodes)) is not None:
            for node in nodes:
                self.manifest.openings[node] = [
                    [pid, number] for opened, pid, number in found if opened == node
                ]
        return found

    def kernel_log(self, pattern: re.Pattern[str]) -> list[str] | None:
        if (lines := self._unrecorded.kernel_log(pattern)) is not None:
            self.manifest.kernel_log = [*(self.manifest.kernel_log or ()), *lines]
        return lines

    def find_library(self, library: str) -> str | None:
        if path := self._unrecorded.find_library(library):
            self.manifest.libraries[library] = path
        return path

    def _find_tool(self, tool: str) -> str | None:
        if (path := self._unrecorded._find_tool(tool)) and tool not in self.manifest.tools:
            self.manifest.tools.append(tool)
        return path

    def _run(self, tool: str, program: list[str], arguments: Sequence[str], user: str | None) -> Output:
        output = super()._run(tool, program, arguments, user)
        self.users.update([user] if user else [])
        self.manifest.outputs[replay.command_line(tool, arguments)] = dataclasses.asdict(output)
        return output


def _save(recorder: _Recorder, info: InstanceInfo, folder: Path) -> None:
    # Copies, as a probe that was given up may still be recording.
    texts, paths = dict(recorder.texts), sorted(recorder.paths.copy())
    manifest = dataclasses.asdict(recorder.manifest)
    scrubber = Scrubber(info, texts, recorder.manifest, recorder.users)
    source = Files(recorder.settings.root)
    for path in paths:
        place = _mirror(source, path, folder, scrubber)
        if place and path in texts:
            place.write_text(f"{scrubber.file(path, texts[path])}\n", encoding="utf-8")
    (folder / replay.MANIFEST).write_text(json.dumps(scrubber.data(manifest), indent=1))


def _mirror(source: Files, path: str, folder: Path, scrubber: Scrubber) -> Path | None:
    """Makes the folders and links that lead to a path, and returns its place. None if it is not there."""
    here, step = folder, ""
    for name in filter(None, path.split("/")):
        step = f"{step}/{name}"
        target = folder / scrubber.path(source.resolve(step))
        if source.link_name(step) and not (link := here / scrubber.path(name)).is_symlink():
            link.symlink_to(os.path.relpath(target, here))
        if not source.exists(step):
            return None
        here = target
        if os.path.isdir(source.locate(step)):
            here.mkdir(parents=True, exist_ok=True)
        else:
            here.parent.mkdir(parents=True, exist_ok=True)
            here.touch()
    return here
