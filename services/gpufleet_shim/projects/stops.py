"""Remembers which containers were stopped on purpose. Docker's API does not tell, once a start has failed."""

from collections.abc import Collection
from pathlib import Path

from gpufleet_shim.runtimes.containers import ManagedContainer
from gpufleet_shim.state.files import BestEffortState, word_file


class Stops:
    """The containers that someone stopped, which the shim does not start again."""

    def __init__(self, path: Path) -> None:
        self._stopped = BestEffortState(word_file(path), set(), "which containers were stopped")

    def __contains__(self, container: ManagedContainer) -> bool:
        return _key(container) in self._stopped.value

    async def update(self, containers: list[ManagedContainer], changing: Collection[str]) -> None:
        """One that is down with no error was stopped by someone, unless a deploy is changing its project."""
        stopped = {
            _key(container)
            for container in containers
            if container in self
            or (container.is_down and not container.error and container.record.project not in changing)
        }
        await self._stopped.set(stopped)


def _key(container: ManagedContainer) -> str:
    """A stop lasts until the next start, even one that the shim did not see."""
    return f"{container.id}@{container.started}"
