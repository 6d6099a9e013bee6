"""The errors that a call to the engine raises.

All are refusals, which a caller must not take for a lost reply.
"""

from gpufleet_rpc.errors import FailedPreconditionError, printable

_GONE = (": no such container", ": container has already been removed")


class EngineDownError(FailedPreconditionError):
    """The engine cannot be reached, or broke off."""


class EngineHungError(EngineDownError):
    """The engine is there, and does not answer."""

    def __init__(self, url: str) -> None:
        super().__init__(f"Docker at {url} does not answer. See `systemctl status docker`.")


class EngineRefusalError(FailedPreconditionError):
    """The engine answered with an error."""

    def __init__(self, status: int, reason: str) -> None:
        self.reason = printable(" ".join(reason.split())).rstrip(".")
        # Podman answers 500 for a container that is removed during the call.
        self.status = 404 if self.reason.endswith(_GONE) else status
        super().__init__(f"Docker says: {self.reason}.")
