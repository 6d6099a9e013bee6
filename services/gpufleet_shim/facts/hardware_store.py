"""Remembers the host's hardware across restarts."""

import dataclasses
import functools
from collections.abc import Iterator

from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.problem_pb2 import SEVERITY_WARNING, Problem
from gpufleet_accelerators import known_hardware
from gpufleet_accelerators.known_hardware import KnownHardware
from gpufleet_accelerators.settings import Settings
from gpufleet_rpc import state_files
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_shim.state.answers import remember
from gpufleet_shim.state.files import StateFile

_REMEMBERED_REQUESTS = 100


class HardwareStore:
    """Keeps the hardware that was last seen, against which a lost accelerator is noticed."""

    def __init__(self, settings: Settings) -> None:
        self._folder = settings.state_dir
        self._file = StateFile[KnownHardware](
            self._folder / known_hardware.FILE_NAME,
            functools.partial(known_hardware.load, self._folder),
            functools.partial(known_hardware.save, self._folder),
        )
        self._saved = self._file.load_or_set_aside() or KnownHardware()
        self._known = dataclasses.replace(self._saved, root=str(settings.root))
        self._save_failure: str | None = None

    @property
    def previous(self) -> InstanceInfo:
        return self._known.info

    async def remember(self, info: InstanceInfo) -> None:
        """A full disk does not stop the reporting. It becomes a problem, and the next pass tries again."""
        self._known = dataclasses.replace(self._known, info=info)
        try:
            await self._save(self._known)
            self._save_failure = None
        except FailedPreconditionError as error:
            self._save_failure = str(error)

    def earlier_reply(self, request_id: str) -> list[str] | None:
        return self._known.accepted.get(request_id)

    async def forget(self, accelerator_ids: list[str], request_id: str) -> None:
        info = InstanceInfo()
        info.CopyFrom(self.previous)
        del info.accelerators[:]
        info.accelerators.extend(
            accelerator for accelerator in self.previous.accelerators if accelerator.id not in accelerator_ids
        )
        replies = remember(self._known.accepted, request_id, accelerator_ids, _REMEMBERED_REQUESTS)
        known = KnownHardware(self._known.root, info, replies)
        await self._save(known)
        self._known = known

    def problems(self) -> Iterator[Problem]:
        if self._save_failure:
            yield Problem(
                code="state_not_saved",
                severity=SEVERITY_WARNING,
                message=self._save_failure,
                cause="The disk is full or read-only. After a restart, a lost GPU could go unnoticed.",
                fix=f"Check the disk with `df -h {self._folder}`.",
            )
        for path in state_files.kept_as_damaged(self._folder):
            yield Problem(
                code="state_damaged",
                severity=SEVERITY_WARNING,
                message=f"A file of the shim's state was damaged, and is kept as {path}.",
                cause="A disk fault or an edit. A lost GPU or an unfinished deploy may be forgotten.",
                fix="Check that every accelerator and container is as it should be, then delete that file.",
            )

    async def _save(self, known: KnownHardware) -> None:
        if known != self._saved:
            await self._file.save(known)
            self._saved = known
