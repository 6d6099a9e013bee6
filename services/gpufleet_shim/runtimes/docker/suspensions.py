"""Keeps the restart policies of the containers that `gpufleet stop` has stopped.

Such a container gives its accelerators back, so the engine must not start it again, even after a reboot.
"""

import asyncio
import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from gpufleet_shim.runtimes.containers import ManagedContainer, Settings
from gpufleet_shim.state.files import json_file

_FORMAT = 1


@dataclass(frozen=True)
class _Stored:
    # By container id, the update that gives it its restart policy back.
    policies: dict[str, Settings] = field(default_factory=dict)


class Suspensions:
    """The restart policies that were taken away, until their containers start again."""

    def __init__(self, path: Path) -> None:
        self._file, self._saving = json_file(path, _Stored, _FORMAT), asyncio.Lock()
        self.policies = (self._file.load_or_set_aside() or _Stored()).policies

    async def keep(self, container: ManagedContainer) -> None:
        async with self._saving:
            await self._save(self.policies | {container.id: container.restart_policy})

    async def forget(self, container_ids: Collection[str]) -> None:
        if self.policies.keys() & container_ids:
            async with self._saving:
                await self._save(
                    {key: kept for key, kept in self.policies.items() if key not in container_ids}
                )

    def shown(self, container: ManagedContainer) -> ManagedContainer:
        """With the policy that its next start gives it, so that a deploy need not replace it."""
        if container.is_running or container.id not in self.policies:
            return container
        return dataclasses.replace(
            container, has_restart_policy=True, restart_policy=self.policies[container.id]
        )

    async def _save(self, policies: dict[str, Settings]) -> None:
        await self._file.save(_Stored(policies))
        self.policies = policies
