"""Finds other people's processes on allocated accelerators."""

from collections.abc import Iterator, Mapping

from gpufleet.common.v1.problem_pb2 import SEVERITY_WARNING, Problem
from gpufleet.common.v1.usage_pb2 import (
    HOLDER_KIND_ALLOCATION,
    HOLDER_KIND_PROJECT,
    AcceleratorUsage,
    Holder,
    Usage,
)
from gpufleet_accelerators.detection import ALLOCATION_VARIABLE
from gpufleet_offers import holders
from gpufleet_shim.devices.checkpoint import Hold


def mark(usage: Usage, allocation_ids: Mapping[int, str], holds: Mapping[str, Hold]) -> None:
    """A stranger is known to have neither the allocation's id in its environment nor its owner's account."""
    for use in usage.accelerators:
        # A container that runs on its user's allocation may have any account.
        is_in_container = any(holder.kind == HOLDER_KIND_PROJECT for holder in use.holders)
        allocations = [] if is_in_container else _allocations(use)
        for process in (holder for holder in use.holders if allocations and holder.pid in allocation_ids):
            claimed = allocation_ids[process.pid]
            process.stranger = not any(
                claimed == holder.name
                or process.user == (holds[holder.name].account or holder.user)
                or not (claimed or holder.user)
                for holder in allocations
            )


def problems(usage: Usage) -> Iterator[Problem]:
    for use in usage.accelerators:
        if stranger := next((holder for holder in use.holders if holder.stranger), None):
            allocation = _allocations(use)[0]
            yield Problem(
                code="stranger_process",
                severity=SEVERITY_WARNING,
                accelerator_id=use.accelerator_id,
                message=f"The {holders.describe(stranger)} is on a GPU that is reserved by the "
                f"{holders.describe(allocation)}.",
                cause="Someone used the GPU without asking for it. Nothing enforces an allocation.",
                fix=f"Ask {stranger.user} to move it, or end it with `sudo kill {stranger.pid}`. If it "
                f"belongs there, start it with {ALLOCATION_VARIABLE} set to the allocation's id.",
            )


def _allocations(use: AcceleratorUsage) -> list[Holder]:
    return [holder for holder in use.holders if holder.kind == HOLDER_KIND_ALLOCATION]
