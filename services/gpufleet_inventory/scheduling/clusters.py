"""Runs executions in Kubernetes clusters, which the queue treats as it treats shims."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence

from gpufleet.common.v1.execution_pb2 import Execution
from gpufleet.common.v1.job_pb2 import JobSpec
from gpufleet.common.v1.user_pb2 import User
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.shim.v1.execution_service_pb2 import (
    StartExecutionRequest,
    StreamExecutionLogRequest,
    StreamExecutionLogResponse,
)
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_rpc import errors


def why_no_pod(spec: JobSpec, user: User | None) -> str:
    """Empty if the job can be a pod."""
    return "" if spec.HasField("container") else "A plain process cannot run in a Kubernetes cluster."


def why_not_on(node: Instance, accelerator_ids: Sequence[str]) -> str:
    """Empty if a pod can ask for these accelerators of this node."""
    return ""


class Clusters:
    """Starts, follows and stops the executions of every fleet that has a namespace."""

    def __init__(self, store: StateStore, on_change: Callable[[], None]) -> None:
        self._store = store
        self._on_change = on_change

    @contextlib.asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        """Follows the executions while this replica has the queue."""
        yield

    def executions(self, fleet: str) -> Mapping[str, Execution] | None:
        """The unended, and the ended that are not acknowledged. None while they are unknown."""
        return None

    async def start(self, fleet: str, node: Instance, request: StartExecutionRequest) -> None:
        """Safe to repeat. Any error but UnavailableError means that no Job was made."""
        raise errors.UnavailableError("The cluster is not followed.")

    async def stop(self, fleet: str, execution_id: str, job_id: str) -> None:
        """It comes to be reported as ended, and one that is unknown will never start."""

    async def acknowledge(self, fleet: str, ids: Sequence[str]) -> None:
        """Takes executions that have ended out of `executions`. Their logs stay."""

    async def logs(
        self, fleet: str, request: StreamExecutionLogRequest
    ) -> AsyncGenerator[StreamExecutionLogResponse, None]:
        yield StreamExecutionLogResponse()
