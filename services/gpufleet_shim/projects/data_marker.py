"""Remembers whether the runtime had projects' data, for a start at which it does not answer."""

from pathlib import Path

from gpufleet_rpc import state_files
from gpufleet_shim.runtimes.containers import Survey
from gpufleet_shim.state.files import BestEffortState, StateFile


class DataMarker:
    """An empty file that exists while the runtime has a project's volume, or a container that mounts data."""

    def __init__(self, path: Path) -> None:
        file = StateFile[bool](
            path,
            path.exists,
            lambda is_set: state_files.write_durably(path, b"") if is_set else path.unlink(missing_ok=True),
        )
        self._has_data = BestEffortState(file, False, "whether the host has volumes")

    @property
    def is_set(self) -> bool:
        return self._has_data.value

    async def update(self, survey: Survey) -> None:
        await self._has_data.set(
            bool(survey.volumes)
            or any(container.has_volumes for container in survey.containers)
            or any(project.volumes for project in survey.unadopted)
        )
