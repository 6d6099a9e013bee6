"""What the shim asks of the process runtime, and what comes of it."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpufleet_rpc.errors import FailedPreconditionError


class NotStartedError(FailedPreconditionError):
    """The program has not run. The text quotes neither its command, its folder nor its environment."""


class DiskFullError(NotStartedError):
    """The program has not run, and another try may succeed once there is room."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    """A program to run. It holds secrets, and is never stored."""

    command: Sequence[str] = field(repr=False)
    directory: str
    # All of it, with the variables that gpufleet sets.
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    umask: int = 0o022
    # The Unix account of a user's job. None is the shim's own, for an admin's job.
    account: str | None = None
    # 0 limits nothing.
    cpus: float = 0
    memory_mib: int = 0
    time_limit_seconds: float | None = None
    grace_seconds: float = 30
    # Real paths of device nodes. A device that is in both stays open to the job.
    forbidden_devices: Sequence[str] = ()
    allowed_devices: Sequence[str] = ()
    # The descriptors of its standard input, output and error. With them, its supervisor writes no log.
    stdio: Sequence[int] = ()


class Outcome(enum.Enum):
    """How a program ended. The values are stored."""

    EXITED = "exited"
    STOPPED = "stopped"
    TIMED_OUT = "timed_out"
    OUT_OF_MEMORY = "out_of_memory"
    # The host restarted, or the supervisor was killed.
    LOST = "lost"
    # It never ran, and this host cannot run it.
    REFUSED = "refused"
    # It never ran, as its start was never asked for or was cut short.
    NEVER_STARTED = "never_started"


@dataclass(frozen=True)
class Result:
    """The end of a program and of all its descendants. Times are seconds since the epoch."""

    outcome: Outcome
    end_time: float
    start_time: float | None = None
    # A signal gives 128 and its number. None if it never ran or its status is unknown.
    exit_code: int | None = None
    # Whole sentences, or empty if the outcome says it all.
    message: str = ""
