"""Builds the gateway's HTTP application, and runs its server."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

import uvicorn
from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from gpufleet_gateway import failures, metrics, openapi, pages, routes
from gpufleet_gateway.encoding import dump
from gpufleet_gateway.front_door import FrontDoor
from gpufleet_gateway.http_protocol import HttpProtocol
from gpufleet_gateway.proxy import Proxy
from gpufleet_gateway.upstream import Upstream
from gpufleet_rpc import defaults, limits, listening
from gpufleet_rpc.addresses import Address, TcpAddress
from gpufleet_rpc.errors import GpufleetError
from gpufleet_rpc.listening import Listen
from gpufleet_rpc.request_counts import RequestCounts
from gpufleet_rpc.tls import ServerTls, Trust

_GRACE_SECONDS = 3
# The fastest level. A listing repeats itself so much that a higher level gains little.
_GZIP_LEVEL = 1


@dataclass(frozen=True)
class Config:
    """Where the gateway listens, and how it reaches the inventory."""

    listen: Listen
    inventory: Address
    trust: Trust
    # Host names to accept besides IP addresses, localhost, this machine's name and the host in `listen`.
    allowed_hosts: tuple[str, ...] = ()
    # The user's own certificate. If None, the gateway uses the inventory's, from the state folder.
    own_tls: ServerTls | None = None


@contextlib.asynccontextmanager
async def running(config: Config) -> AsyncIterator[TcpAddress]:
    address, tls = config.listen.address, _tls(config)
    assert isinstance(address, TcpAddress)
    async with contextlib.AsyncExitStack() as channels:
        proxy = Proxy(Upstream(config.inventory, config.trust, channels), needs_token=tls is not None)
        hosts = (address.host, socket.gethostname(), *config.allowed_hosts)
        counts = RequestCounts()
        server = _Server(
            uvicorn.Config(
                FrontDoor(_application(proxy, counts), hosts, counts),
                http=HttpProtocol,
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=_GRACE_SECONDS,
            )
        )
        server.config.load()
        server.config.ssl = tls.for_http() if tls else None
        sockets = listening.bind(address)
        for sock in sockets:
            # Only the kernel can tell a slow client from a stalled one, so it drops those that stall.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * limits.STALLED_SECONDS))
        serving = asyncio.create_task(server.serve(sockets))
        try:
            yield TcpAddress(address.host, sockets[0].getsockname()[1])
        finally:
            proxy.end_streams()
            server.should_exit = True
            await serving


def _tls(config: Config) -> ServerTls | None:
    if not config.listen.needs_tls():
        listening.check_plain("gateway", config.listen.address)
        return None
    identity = config.trust.state_dir / defaults.SERVER_IDENTITY
    if not config.own_tls and not identity.exists():
        raise config.listen.refusal("Pass --tls-cert and --tls-key, or the inventory's --state-dir.")
    return config.own_tls or ServerTls(identity, identity)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to the process, which may run other services too."""
        yield


def _application(proxy: Proxy, counts: RequestCounts) -> Starlette:
    declared = list(routes.declared_by(routes.inventory_services()))
    verbs_by_path: dict[str, dict[str, routes.Route]] = {}
    for route in declared:
        verbs_by_path.setdefault(route.path, {})[route.verb] = route

    async def forward(verbs: dict[str, routes.Route], request: Request) -> Response:
        return await proxy.forward(verbs["GET" if request.method == "HEAD" else request.method], request)

    async def constant(body: bytes, _request: Request) -> Response:
        return Response(body, media_type="application/json")

    # `{name}:verb` goes before `{name}`, which would match it too.
    paths = sorted(verbs_by_path, key=lambda path: ":" not in path)
    application = Starlette(
        routes=[
            *pages.routes(),
            routing.Route("/healthz", functools.partial(constant, dump({"status": "ok"}))),
            routing.Route("/metrics", functools.partial(metrics.page, proxy, counts)),
            routing.Route("/openapi.json", functools.partial(constant, dump(openapi.document(declared)))),
            *(
                routing.Route(
                    path, functools.partial(forward, verbs_by_path[path]), methods=verbs_by_path[path]
                )
                for path in paths
            ),
        ],
        # It flushes after each part of a stream, so a watch's events are not held back.
        middleware=[Middleware(GZipMiddleware, compresslevel=_GZIP_LEVEL, exclude_content_types=())],
        exception_handlers=dict.fromkeys(
            (HTTPException, GpufleetError, ClientDisconnect, Exception), failures.handle
        ),
    )
    application.router.redirect_slashes = False
    return application
