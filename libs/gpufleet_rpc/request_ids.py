"""Creates and propagates the id that follows a request through the logs of every service."""

import os
import re
from contextvars import ContextVar

from gpufleet_rpc.errors import InvalidArgumentError

HEADER = "x-request-id"
MAX_LENGTH = 128
_WELL_FORMED = re.compile(rf"[\w.:/=+-]{{1,{MAX_LENGTH}}}", re.ASCII)

current: ContextVar[str | None] = ContextVar("request_id", default=None)


def new() -> str:
    return os.urandom(12).hex()


def adopt(offered: object) -> str:
    """Makes the caller's id the current one, or a new id if the caller gave none that is fit for a log."""
    request_id = offered if isinstance(offered, str) and _WELL_FORMED.fullmatch(offered) else new()
    current.set(request_id)
    return request_id


def metadata() -> tuple[tuple[str, str], ...]:
    return ((HEADER, current.get() or new()),)


def check(request_id: str) -> None:
    """For the `request_id` field of a write, which is stored."""
    if len(request_id) > MAX_LENGTH or not request_id.isprintable():
        raise InvalidArgumentError(f"A request id holds at most {MAX_LENGTH} printable characters.")
