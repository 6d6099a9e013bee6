"""One error vocabulary for servers, clients, the gateway and the CLI."""

# gRPC hides the status of an error whose text is too long for a header.
MAX_MESSAGE_LENGTH = 600
# Clients tell an older server by this text, so it never changes.
UNKNOWN_FIELDS = (
    "The request has fields that this server does not know, so nothing was changed. "
    "Upgrade gpufleet on the server."
)


class GpufleetError(Exception):
    """The base class of gpufleet's errors.

    The text is for people, and `code` is the name of the gRPC status.
    """

    code = "INTERNAL"


class InvalidArgumentError(GpufleetError):
    """The request is wrong whatever the state of the fleet."""

    code = "INVALID_ARGUMENT"


class NotFoundError(GpufleetError):
    """What the request names does not exist."""

    code = "NOT_FOUND"


class AlreadyExistsError(GpufleetError):
    """What the request would make is there already."""

    code = "ALREADY_EXISTS"


class FailedPreconditionError(GpufleetError):
    """Someone must change something before this can work."""

    code = "FAILED_PRECONDITION"


class UnauthenticatedError(GpufleetError):
    """The credential is missing or not valid."""

    code = "UNAUTHENTICATED"


class PermissionDeniedError(GpufleetError):
    """The credential is valid and does not allow this."""

    code = "PERMISSION_DENIED"


class ResourceExhaustedError(GpufleetError):
    """Too few accelerators are idle, or none that fit."""

    code = "RESOURCE_EXHAUSTED"


class TooManyRequestsError(GpufleetError):
    """The caller asks too often or holds too many streams. Nothing was done."""

    code = "RESOURCE_EXHAUSTED"

    def __init__(self, message: str, retry_after_seconds: int = 1) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class UnimplementedError(GpufleetError):
    """The peer is too old for this."""

    code = "UNIMPLEMENTED"


class UnavailableError(GpufleetError):
    """The peer cannot be reached now. Trying again may work."""

    code = "UNAVAILABLE"


class DeadlineExceededError(GpufleetError):
    """The peer did not answer in time. A write may still have happened."""

    code = "DEADLINE_EXCEEDED"


_BY_CODE = {kind.code: kind for kind in GpufleetError.__subclasses__() if kind is not TooManyRequestsError}


def from_code(code: str, message: str) -> GpufleetError:
    error = _BY_CODE.get(code, GpufleetError)(message)
    error.code = code
    return error


def printable(text: str) -> str:
    """Text from elsewhere, safe for a terminal or a log line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "\ufffd" for c in text)


def quoted(text: str) -> str:
    """A user's input, short enough to stand in a message."""
    return repr(text if len(text) <= 120 else f"{text[:117]}...")
