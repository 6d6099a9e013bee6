"""Works around a memory leak in grpc.aio, which frees a batch only if it succeeds while it is awaited.

Each attempt to watch a host that is down would lose 500 bytes, and each stream that is dropped 100.
"""

import asyncio
import contextlib
import functools
import importlib
from collections.abc import Callable, Coroutine
from typing import Any

import grpc

from gpufleet_rpc import logs

# The patch relies on gRPC's private code, so only these releases get it. pyproject.toml allows no other.
CHECKED_RELEASES = ("1.86.",)

# It starts the operations, waits for one future, and then reads their results and frees them.
_Batch = Coroutine[asyncio.Future[None], None, None]


@functools.cache
def mend() -> None:
    """For the whole process, so not for a program that only uses the client."""
    if grpc.__version__.startswith(CHECKED_RELEASES):
        core: Any = importlib.import_module("grpc._cython.cygrpc")
        core.execute_batch = functools.partial(_execute_to_its_end, core.execute_batch)
    else:
        logs.logger("runtime").warning(
            "gRPC's memory leak is not patched in this grpcio, so memory may grow with each failed call",
            installed=grpc.__version__,
            supported=", ".join(f"{release}*" for release in CHECKED_RELEASES),
        )


def _execute_to_its_end(execute: Callable[..., _Batch], *arguments: object) -> asyncio.Future[None]:
    """No coroutine, whose frame an error would keep in a cycle, and with it the call's connection."""
    batch = execute(*arguments)
    outcome = batch.send(None)
    # Not `asyncio.shield`, which from Python 3.14 logs an error that comes after the caller has left.
    awaited = outcome.get_loop().create_future()
    outcome.add_done_callback(functools.partial(_finish, batch, awaited))
    return awaited


def _finish(batch: _Batch, awaited: asyncio.Future[None], outcome: asyncio.Future[None]) -> None:
    error = outcome.exception()
    with contextlib.suppress(StopIteration):
        if error:
            # This ends its wait as a result would.
            batch.throw(StopIteration())
        else:
            batch.send(None)
    if awaited.cancelled():
        return
    if error:
        awaited.set_exception(error)
    else:
        awaited.set_result(None)
