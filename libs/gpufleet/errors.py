"""The errors that `gpufleet.client.Client` raises."""

from gpufleet_rpc.errors import (
    AlreadyExistsError,
    DeadlineExceededError,
    FailedPreconditionError,
    GpufleetError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    TooManyRequestsError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
)

__all__ = [
    "AlreadyExistsError",
    "DeadlineExceededError",
    "FailedPreconditionError",
    "GpufleetError",
    "InvalidArgumentError",
    "NotFoundError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "TooManyRequestsError",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
]

# Tracebacks and pickles name the public module, not the one that defines the classes.
for _name in __all__:
    globals()[_name].__module__ = __name__
