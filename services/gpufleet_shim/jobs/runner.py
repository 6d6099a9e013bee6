"""The protocol through which an execution drives its program, as a plain process or in a container."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from gpufleet.common.v1 import execution_pb2 as pb
from gpufleet.shim.v1.execution_service_pb2 import StartExecutionRequest
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_shim.jobs.consoles import Console
from gpufleet_shim.jobs.records import Record


class BusyError(FailedPreconditionError):
    """A program cannot start now, for a cause that passes."""


class AttemptFailedError(FailedPreconditionError):
    """A program cannot start, for a cause that may pass or may not. So this costs its job an attempt."""


@dataclass(frozen=True)
class Exit:
    """How a program ended. Nothing of it runs, and its log is complete."""

    # None if that is unknown.
    code: int | None
    time: float | None = None
    # As far as its runtime can tell.
    ending: pb.Ending.ValueType = pb.ENDING_EXITED
    message: str = ""
    # Says how its runtime has failed meanwhile, which may be what killed it.
    loss: str = ""


class Runner(Protocol):
    """Runs the program of one execution, which outlives the shim.

    `prepare` and `start` raise a `GpufleetError` if the program has not started and never will. It is a
    `BusyError` or an `AttemptFailedError` unless the cause lasts. The other methods also work on what an
    earlier shim started.
    """

    @property
    def console(self) -> Console | None:
        """Set from its start, if this shim has started it and it is interactive."""

    async def prepare(
        self, record: Record, request: StartExecutionRequest, tell: Callable[[str], None], /
    ) -> None:
        """Does what is slow or may be refused, short of starting. `tell` takes news for people."""

    async def start(self, record: Record, request: StartExecutionRequest) -> None:
        """Starts the program, or leaves it to `start_time` to find out whether it did."""

    async def start_time(self, record: Record) -> float | None:
        """When its program started. None if it has not, and never will."""

    async def wait(self, record: Record, /) -> Exit:
        """Waits for the end of a program that has started, while its output goes to the log."""

    async def stop(self, record: Record, /) -> None:
        """Sends SIGTERM, and SIGKILL after the grace period."""

    def cleared(self, record: Record, /) -> AbstractAsyncContextManager[object]:
        """Removes what is left of it. The block gives its accelerators back."""

    async def close(self) -> None:
        """Lets go of the program, which may still run."""
