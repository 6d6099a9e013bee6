"""Passes one HTTP request to the inventory, and its reply back."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from gpufleet_gateway import decoding, failures
from gpufleet_gateway.encoding import Encoder
from gpufleet_gateway.front_door import address_of
from gpufleet_gateway.routes import Route
from gpufleet_gateway.upstream import Upstream
from gpufleet_rpc import errors, limits, request_ids

CALL_SECONDS = 35.0
# Keeps proxies from closing a quiet stream.
HEARTBEAT_SECONDS = 15.0

_Read = Callable[[], Awaitable[bytes]]


class Proxy:
    """Forwards HTTP requests as gRPC calls, and sends streamed replies as server-sent events."""

    def __init__(self, upstream: Upstream, *, needs_token: bool) -> None:
        self._upstream = upstream
        self.needs_token = needs_token
        self._encoder = Encoder()
        self._stopping: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def end_streams(self) -> None:
        self._stopping.set_result(b"")

    async def forward(self, route: Route, request: Request) -> Response:
        metadata = self._metadata(request)
        message = await decoding.request_message(route, request)
        data, view = message.SerializeToString(), getattr(message, "view", 0)
        channel: Any = await self._upstream.channel()
        if route.method.server_streaming and request.method == "HEAD":
            return Response(media_type="text/event-stream")
        if route.method.server_streaming:
            call = channel.unary_stream(route.grpc_path)(data, metadata=metadata)
            return await self._stream(functools.partial(self._read, route, view, call), call)
        with self._upstream.explained():
            reply = await channel.unary_unary(route.grpc_path)(data, timeout=CALL_SECONDS, metadata=metadata)
        return Response(
            await self._encode(route, view, route.reply_type.FromString(reply)), media_type="application/json"
        )

    async def ask(self, grpc_path: str, request: Request, seconds: float) -> bytes:
        """Calls a method that takes an empty message, with the request's credential."""
        metadata = self._metadata(request)
        channel: Any = await self._upstream.channel()
        with self._upstream.explained():
            return bytes(await channel.unary_unary(grpc_path)(b"", timeout=seconds, metadata=metadata))

    def _metadata(self, request: Request) -> tuple[tuple[str, str], ...]:
        # The inventory checks the token, but it may see the gateway as a local caller that needs none.
        if self.needs_token and "authorization" not in request.headers:
            raise errors.UnauthenticatedError(
                "This needs a token, in the header `Authorization: Bearer TOKEN`."
            )
        user = (limits.FORWARDED_FOR, address_of(request.scope))
        return (*request_ids.metadata(), *_credential(request), user)

    async def _stream(self, read: _Read, call: Any) -> Response:
        reading = asyncio.ensure_future(read())
        # A refusal or a dead inventory should be an HTTP status like any other.
        await asyncio.wait(
            [reading, self._stopping], timeout=CALL_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
        if reading.done():
            reading.result()
        events = self._events(read, call, reading)
        return StreamingResponse(events, headers={"X-Accel-Buffering": "no"}, media_type="text/event-stream")

    async def _events(self, read: _Read, call: Any, reading: asyncio.Future[bytes]) -> AsyncIterator[bytes]:
        try:
            while True:
                either: list[asyncio.Future[Any]] = [reading, self._stopping]
                await asyncio.wait(either, timeout=HEARTBEAT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                if self._stopping.done():
                    return
                if not reading.done():
                    yield b":\n\n"
                elif event := reading.result():
                    yield event
                    reading = asyncio.ensure_future(read())
                else:
                    return
        except errors.GpufleetError as error:
            yield b"event: error\ndata: %b\n\n" % failures.body(error.code, str(error))
        finally:
            reading.cancel()
            call.cancel()

    async def _read(self, route: Route, view: int, call: Any) -> bytes:
        """The next reply as a server-sent event. Empty at the end of the stream."""
        with self._upstream.explained():
            data = await call.read()
        if data is grpc.aio.EOF:
            return b""
        reply = route.reply_type.FromString(data)
        resume_at = b"id: %b\n" % token.encode() if (token := getattr(reply, "resume_token", "")) else b""
        return b"%bdata: %b\n\n" % (resume_at, await self._encode(route, view, reply))

    async def _encode(self, route: Route, view: int, reply: Any) -> bytes:
        return await self._encoder.encode(
            getattr(reply, route.reply_field) if route.reply_field else reply, view
        )


def _credential(request: Request) -> list[tuple[str, str]]:
    header = request.headers.get("authorization")
    if header is None:
        return []
    if len(header) > 1024 or not (header.isascii() and header.isprintable()):
        raise errors.UnauthenticatedError("The Authorization header is not `Bearer` and a token.")
    return [("authorization", header)]
