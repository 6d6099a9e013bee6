"""Streams an execution's log, which its node keeps and the API server passes on."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from gpufleet.common.v1.container_pb2 import LogChunk
from gpufleet.shim.v1.execution_service_pb2 import StreamExecutionLogRequest, StreamExecutionLogResponse
from gpufleet_kubernetes.jobs import marks
from gpufleet_kubernetes.jobs.namespace import REFUSALS, Namespace
from gpufleet_kubernetes.jobs.objects import Pod
from gpufleet_rpc import errors

POLL_SECONDS = 0.5
_ANSWER_SECONDS = 30.0
# A job may be silent for days, and so may a connection that is half open.
_SILENCE_SECONDS = 600.0
_MAX_TAIL_BYTES = 16 * 2**20
_MAX_CHUNK_BYTES = 64 * 2**10


async def stream(
    namespace: Namespace, request: StreamExecutionLogRequest
) -> AsyncGenerator[StreamExecutionLogResponse, None]:
    """A kubelet knows no offsets, so each request reads from the start and leaves out what was sent."""
    offset, needs_tail, was_there = request.offset, request.HasField("tail"), False
    while True:
        pod = await namespace.pod(request.id)
        if pod and pod.has_started:
            was_there = True
            if needs_tail:
                offset, needs_tail = max(offset, await _start_of_tail(namespace, pod, request.tail)), False
            pieces = _read(namespace, pod, offset, follow=request.follow and pod.may_run)
            async with contextlib.aclosing(pieces):
                async for data in pieces:
                    offset += len(data)
                    yield StreamExecutionLogResponse(log=LogChunk(data=data), offset=offset)
        is_over = not pod.may_run if pod else was_there or await _has_ended_unstarted(namespace, request.id)
        if is_over or not request.follow:
            return
        await asyncio.sleep(POLL_SECONDS)


async def _has_ended_unstarted(namespace: Namespace, execution_id: str) -> bool:
    """For one that has no pod. Raises NotFoundError if it had a log."""
    job = await namespace.job(execution_id)
    if not job or (job.ended and (job.ended.HasField("start_time") or job.ended.HasField("exit_code"))):
        raise errors.NotFoundError("Its log is no longer kept, as its pod has been deleted.")
    return bool(job.ended)


async def _start_of_tail(namespace: Namespace, pod: Pod, lines: int) -> int:
    size, kept = 0, bytearray()
    async with contextlib.aclosing(_read(namespace, pod, 0, follow=False)) as pieces:
        async for data in pieces:
            size += len(data)
            kept += data
            del kept[:-_MAX_TAIL_BYTES]
    position = len(kept) - kept.endswith(b"\n")
    for _ in range(lines):
        if (position := kept.rfind(b"\n", 0, position)) < 0:
            break
    return size - len(kept) + position + 1 if lines else size


async def _read(namespace: Namespace, pod: Pod, skipped: int, *, follow: bool) -> AsyncGenerator[bytes, None]:
    path, is_open = await namespace.path("pods", pod.name, "log"), False
    patience = _SILENCE_SECONDS if follow else _ANSWER_SECONDS
    try:
        reading = namespace.api.reading(path, patience, container=marks.CONTAINER, follow=str(follow).lower())
        async with reading as pieces:
            is_open = True
            async for data in pieces:
                for start in range(skipped, len(data), _MAX_CHUNK_BYTES):
                    yield data[start : start + _MAX_CHUNK_BYTES]
                skipped = max(0, skipped - len(data))
    except errors.UnavailableError:
        # Whoever follows asks again.
        if not (follow and is_open):
            raise
    except errors.NotFoundError as error:
        raise errors.NotFoundError(f"Its log is no longer kept. {error}") from None
    except REFUSALS as error:
        raise errors.FailedPreconditionError(f"Its log cannot be read. {error}") from None
