"""Detects memory that is taken though the driver lists no process for it."""

from collections.abc import Iterator

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.problem_pb2 import SEVERITY_INFO, SEVERITY_WARNING, Problem
from gpufleet.common.v1.usage_pb2 import HOLDER_KIND_PROCESS, Holder, Usage

# Some drivers count their own reserve as used, which is up to 1 GiB.
RESERVE_MIB = 1536
# Real desktops leave up to 2.3 GiB unexplained.
DISPLAY_MIB = 4096
# A vGPU's guest driver keeps about a twelfth for itself.
_VGPU_RESERVE_DIVISOR = 8


def holders(accelerator: Accelerator, unexplained_mib: int, *, has_display: bool) -> list[Holder]:
    total = accelerator.memory_mib
    allowed = max(
        DISPLAY_MIB if has_display else RESERVE_MIB, accelerator.virtual * total // _VGPU_RESERVE_DIVISOR
    )
    is_taken = not accelerator.unified_memory and unexplained_mib > min(allowed, total // 2 or allowed)
    return [Holder(kind=HOLDER_KIND_PROCESS, unlisted=True)] if is_taken else []


def problems(info: InstanceInfo, usage: Usage) -> Iterator[Problem]:
    held = {
        use.accelerator_id for use in usage.accelerators if any(holder.unlisted for holder in use.holders)
    }
    for accelerator in info.accelerators:
        if accelerator.id in held:
            place = accelerator.pci_address or accelerator.id
            nodes = " ".join(accelerator.device_nodes) or "/dev/nvidia*"
            yield Problem(
                code="memory_held",
                # WSL2 never lists a process.
                severity=SEVERITY_INFO if info.wsl else SEVERITY_WARNING,
                accelerator_id=accelerator.id,
                vendor=accelerator.vendor,
                message=f"The memory of the {accelerator.name or 'GPU'} at {place} is taken, "
                "and the driver lists no process for it.",
                cause="The process is in another container or on Windows, or it died and left a child.",
                fix="Find it with `sudo fuser -v /dev/dxg`, or in Windows' Task Manager."
                if info.wsl
                else f"Find it with `sudo fuser -v {nodes}`, on the host. If there is none, reset the GPU.",
            )
