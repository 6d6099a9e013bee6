"""Waits for a container to be healthy, or to finish."""

import asyncio
import time

from gpufleet.common.v1 import project_pb2 as pb
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_shim.runtimes.containers import ManagedContainer, Record
from gpufleet_shim.runtimes.runtime import Runtime

POLL_SECONDS = 0.1
# The conditions that take time, each as what a container is to do.
GOALS: dict[int, str] = {pb.CONDITION_HEALTHY: "be healthy", pb.CONDITION_COMPLETED: "finish"}


async def until(runtime: Runtime, container_id: str, record: Record, condition: int, seconds: float) -> str:
    """Empty once the container meets one of `GOALS`. Otherwise what it did, such as `is unhealthy`."""
    deadline = time.monotonic() + seconds
    while (verdict := _verdict(await inspect(runtime, container_id, record), condition)) is None:
        if time.monotonic() > deadline:
            return f"did not {GOALS[condition]} within {seconds / 60:.0f} minutes"
        await asyncio.sleep(POLL_SECONDS)
    return verdict


async def inspect(runtime: Runtime, container_id: str, record: Record) -> ManagedContainer:
    container = await runtime.inspect(container_id, record)
    if not container:
        raise FailedPreconditionError(f"Someone removed {record.name} during the deploy.")
    return container


def _verdict(container: ManagedContainer, condition: int) -> str | None:
    """Empty if the condition is met, why it never will be, or None while that is open."""
    has_ended = not container.is_running
    if condition == pb.CONDITION_COMPLETED and not (has_ended and container.exit_code):
        return "" if has_ended else None
    if has_ended:
        return f"exited with status {container.exit_code}"
    if container.state == "restarting":
        return None
    verdicts = {"healthy": "", "unhealthy": "is unhealthy", None: "has no health check"}
    return verdicts.get(container.health)
