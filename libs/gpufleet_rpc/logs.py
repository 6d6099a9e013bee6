"""Writes structured logs to stderr: as text on a terminal, and as JSON anywhere else."""

import contextlib
import logging
import os
import sys
from typing import TYPE_CHECKING

from gpufleet_rpc import request_ids

# structlog imports these wherever it finds them, which would cost the shim 5 MB, and neither is used.
_hidden = [name for name in ("rich", "greenlet") if sys.modules.setdefault(name, None) is None]  # type: ignore[arg-type]
import structlog  # noqa: E402

for _name in _hidden:
    del sys.modules[_name]

if TYPE_CHECKING:
    from structlog.typing import EventDict, FilteringBoundLogger, Processor


def logger(service: str) -> "FilteringBoundLogger":
    log: FilteringBoundLogger = structlog.get_logger(service=service)
    return log


def configure(level: str) -> None:
    terminal = os.isatty(2)
    renderers: list[Processor] = (
        [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
        if terminal
        else [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    )
    structlog.configure(
        processors=[
            _add_request_id,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="%H:%M:%S" if terminal else "iso", utc=not terminal),
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryLogs()], force=True)


def _add_request_id(_logger: object, _method: str, event: "EventDict") -> "EventDict":
    if request_id := request_ids.current.get():
        event["request_id"] = request_id
    return event


class _Stderr:
    """A log that cannot be written, to a full disk or a closed pipe, must not stop the service."""

    def write(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"{line}\n".encode(errors="replace"))

    debug = info = warning = error = write


class _LibraryLogs(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = logging.ERROR if record.levelno >= logging.ERROR else logging.WARNING
        # gRPC's word for a caller that left just as its reply was being sent.
        if record.getMessage().startswith("ExecuteBatchError"):
            level = logging.DEBUG
        structlog.get_logger(library=record.name).log(level, record.getMessage(), exc_info=record.exc_info)
