"""Remembers whether the runtime had projects' data, for a start at which it does not answer."""

import contextlib
from pathlib import Path

from gpufleet_rpc import logs, state_files
from gpufleet_rpc.errors import GpufleetError
from gpufleet_shim.runtimes.containers import Survey
from gpufleet_shim.state.files import StateFile

log = logs.logger("shim")


class DataMarker:
    """An empty file that exists while the runtime has a project's volume, or a container that mounts data."""

    def __init__(self, path: Path) -> None:
        self._file = StateFile[bool](
            path,
            path.exists,
            lambda is_set: state_files.write_durably(path, b"") if is_set else path.unlink(missing_ok=True),
        )
        self.is_set = False
        with contextlib.suppress(OSError):
            self.is_set = bool(self._file.load())

    async def update(self, survey: Survey) -> None:
        has_data = (
            bool(survey.volumes)
            or any(container.has_volumes for container in survey.containers)
            or any(project.volumes for project in survey.unadopted)
        )
        if has_data != self.is_set:
            self.is_set = has_data
            try:
                await self._file.save(has_data)
            except GpufleetError as error:
                log.warning("cannot save whether the host has volumes", reason=str(error))
