"""A small HTTP server for `/metrics`. A web framework is too large for a shim."""

import asyncio
import contextlib
import hmac
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from pathlib import Path

import h11

from gpufleet_rpc import exposition, lifecycle, listening, logs, tokens
from gpufleet_rpc.addresses import TcpAddress
from gpufleet_rpc.tls import ServerTls

TOKEN_FILE = "metrics.token"
MAX_CONNECTIONS = 64
_CONNECTION_SECONDS = 10.0

Page = Callable[[], Awaitable[bytes]]


@contextlib.asynccontextmanager
async def serving(
    page: Page, address: TcpAddress, tls: ServerTls | None, state_dir: Path
) -> AsyncIterator[None]:
    """Over TLS it asks for a token of its own: the inventory's certificate would make Prometheus root."""
    if tls is None:
        listening.check_plain("shim", address)
    responder = _Responder(page, _token_hash(state_dir / TOKEN_FILE) if tls else None)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(responder.hang_up)
        for listener in listening.bind(address):
            server = await asyncio.start_server(
                responder.accept,
                sock=listener,
                ssl=tls.for_http() if tls else None,
                ssl_handshake_timeout=_CONNECTION_SECONDS if tls else None,
            )
            stack.callback(server.close)
            bound = TcpAddress(address.host, listener.getsockname()[1])
        logs.logger("shim").info("serving metrics", url=f"{'https' if tls else 'http'}://{bound}/metrics")
        yield


def _token_hash(path: Path) -> str:
    return tokens.sha256(tokens.read_or_make(path))


class _Responder:
    """Answers one request a connection."""

    def __init__(self, page: Page, token_hash: str | None) -> None:
        self._page = page
        self._token_hash = token_hash
        self._connections: set[asyncio.Task[None]] = set()

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            writer.transport.abort()
            return
        task = lifecycle.spawn(self._converse(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)

    async def hang_up(self) -> None:
        await lifecycle.cancel(*self._connections)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        protocol = h11.Connection(h11.SERVER)
        try:
            with contextlib.suppress(OSError, h11.ProtocolError):
                async with asyncio.timeout(_CONNECTION_SECONDS):
                    while (request := protocol.next_event()) is h11.NEED_DATA:
                        protocol.receive_data(await reader.read(2**14))
                    if isinstance(request, h11.Request):
                        status, body = await self._answer(request)
                        writer.write(protocol.send(_head(status, len(body))))
                        writer.write(b"" if request.method == b"HEAD" else body)
                        writer.close()
                        await writer.wait_closed()
        finally:
            writer.transport.abort()

    async def _answer(self, request: h11.Request) -> tuple[HTTPStatus, bytes]:
        if not self._admits(dict(request.headers).get(b"authorization", b"").decode(errors="replace")):
            return HTTPStatus.UNAUTHORIZED, f"This needs the token in the shim's {TOKEN_FILE}.\n".encode()
        if request.target.partition(b"?")[0] != b"/metrics":
            return HTTPStatus.NOT_FOUND, b"There is only /metrics.\n"
        if request.method not in (b"GET", b"HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, b"/metrics takes GET.\n"
        return HTTPStatus.OK, await self._page()

    def _admits(self, authorization: str) -> bool:
        if self._token_hash is None:
            return True
        scheme, _, secret = authorization.partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(tokens.sha256(secret), self._token_hash)


def _head(status: HTTPStatus, length: int) -> h11.Response:
    headers = {
        "Content-Type": exposition.CONTENT_TYPE,
        "Content-Length": str(length),
        "X-Content-Type-Options": "nosniff",
        "Connection": "close",
    }
    if status is HTTPStatus.UNAUTHORIZED:
        headers["WWW-Authenticate"] = "Bearer"
    return h11.Response(status_code=status, reason=status.phrase, headers=list(headers.items()))
