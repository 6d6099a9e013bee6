"""Remembers which containers were stopped on purpose. Docker's API does not tell, once a start has failed."""

import contextlib
from collections.abc import Collection
from pathlib import Path

from gpufleet_rpc import logs, state_files
from gpufleet_rpc.errors import GpufleetError
from gpufleet_shim.runtimes.containers import ManagedContainer
from gpufleet_shim.state.files import StateFile

log = logs.logger("shim")


class Stops:
    """The containers that someone stopped, which the shim does not start again."""

    def __init__(self, path: Path) -> None:
        self._file = StateFile[set[str]](
            path,
            lambda: set(path.read_text(errors="replace").split()),
            lambda stopped: state_files.write_durably(path, "\n".join(stopped).encode()),
        )
        self._stopped: set[str] = set()
        with contextlib.suppress(OSError):
            self._stopped = self._file.load() or set()

    def __contains__(self, container: ManagedContainer) -> bool:
        return _key(container) in self._stopped

    async def update(self, containers: list[ManagedContainer], changing: Collection[str]) -> None:
        """One that is down with no error was stopped by someone, unless a deploy is changing its project."""
        stopped = {
            _key(container)
            for container in containers
            if container in self
            or (container.is_down and not container.error and container.record.project not in changing)
        }
        if stopped != self._stopped:
            self._stopped = stopped
            try:
                await self._file.save(stopped)
            except GpufleetError as error:
                log.warning("cannot save which containers were stopped", reason=str(error))


def _key(container: ManagedContainer) -> str:
    """A stop lasts until the next start, even one that the shim did not see."""
    return f"{container.id}@{container.started}"
