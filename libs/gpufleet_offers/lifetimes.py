"""Decides how long accelerators are held. The shim and the inventory share it."""

from google.protobuf.duration_pb2 import Duration

from gpufleet.common.v1.user_pb2 import User
from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError

MAX_SECONDS = 10 * 365 * 24 * 3600
# How long work has between SIGTERM and SIGKILL, unless a job asks for another time.
GRACE_SECONDS = 30
MAX_GRACE_SECONDS = 600
_UNITS = {"d": 24 * 3600, "h": 3600, "m": 60}


def seconds(asked: Duration | None, user: User | None) -> float | None:
    """What was asked, or else the user's longest hold. None is for as long as they like."""
    longest = user.max_time.ToNanoseconds() / 1e9 if user else 0
    if asked is None:
        return longest or None
    lifetime = asked.ToNanoseconds() / 1e9
    if not 0 < lifetime <= MAX_SECONDS:
        raise InvalidArgumentError("An allocation lasts for more than no time, and at most ten years.")
    if user and 0 < longest < lifetime:
        raise FailedPreconditionError(
            f"{user.name} may hold GPUs for at most {in_words(user.max_time)}, and this asks for "
            f"{in_words(asked)}."
        )
    return lifetime


def in_words(duration: Duration) -> str:
    """As the CLI takes it, such as `1h30m`."""
    left, parts = duration.ToNanoseconds() / 1e9, []
    for unit, size in _UNITS.items():
        count, left = divmod(left, size)
        parts += [f"{count:.0f}{unit}"] if count else []
    return "".join([*parts, f"{left:g}s" if left or not parts else ""])
