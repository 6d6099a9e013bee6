"""What every call about a project works with."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpufleet.common.v1.project_pb2 import Project
from gpufleet.inventory.v1.project_service_pb2 import Origin
from gpufleet_inventory.projects.choices import choices_for
from gpufleet_inventory.projects.fitting import Situation
from gpufleet_inventory.projects.footprints import Footprints
from gpufleet_inventory.projects.hosts import Hosts
from gpufleet_inventory.projects.placement import Layout, place
from gpufleet_inventory.projects.turns import Turns
from gpufleet_inventory.scheduling.placing import Placer
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_rpc.errors import GpufleetError


@dataclass(frozen=True)
class Context:
    cache: InstanceCache
    placer: Placer
    footprints: Footprints
    hosts: Hosts
    turns: Turns

    async def lay_out(
        self, project: Project, origin: Origin, refusals: Mapping[str, GpufleetError]
    ) -> Layout:
        choices = await choices_for(project, self.cache, self.placer, refusals)
        footprints = self.footprints.of(project.name)
        situation = Situation(project, footprints, origin, origin.boot_id == _boot_id(), refusals)
        layout = await asyncio.to_thread(place, situation, choices)
        layout.notes += (f"{name} is passed over. {refusal}" for name, refusal in refusals.items())
        return layout


def _boot_id() -> str | None:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None
