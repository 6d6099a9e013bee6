"""Gives accelerators to containers that only watch them, and keeps their processes from being holders."""

from collections.abc import Collection

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.usage_pb2 import Usage
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_accelerators.files import Files
from gpufleet_offers import choosing


def choose(info: InstanceInfo, request: GpuRequest, watched: Collection[str]) -> list[Accelerator]:
    """Chooses as on an idle host. What it has `watched` so far goes first, even if that has failed since."""
    idle = Instance(info=info)
    for accelerator in idle.info.accelerators:
        accelerator.allocatable |= accelerator.id in watched
    chosen = {accelerator.id for accelerator in choosing.choose(idle, request, own=watched)}
    return [accelerator for accelerator in info.accelerators if accelerator.id in chosen]


def without_processes_of(container_ids: Collection[str], detected: Usage, files: Files) -> Usage:
    def is_theirs(pid: int) -> bool:
        groups = files.read(f"proc/{pid}/cgroup") or ""
        return any(container_id in groups for container_id in container_ids)

    usage = Usage()
    usage.CopyFrom(detected)
    for use in usage.accelerators:
        for holder in [holder for holder in use.holders if holder.pid and is_theirs(holder.pid)]:
            use.holders.remove(holder)
    return usage
