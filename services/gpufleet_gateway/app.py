"""The gateway's entry point."""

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
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from gpufleet_gateway import failures, openapi, routes
from gpufleet_gateway.encoding import dump
from gpufleet_gateway.front_door import FrontDoor
from gpufleet_gateway.proxy import Proxy
from gpufleet_rpc import channels, listening, logs
from gpufleet_rpc.addresses import Address, TcpAddress
from gpufleet_rpc.errors import GpufleetError

_GRACE_SECONDS = 3


@dataclass(frozen=True)
class Config:
    listen: TcpAddress
    inventory: Address
    # Beside IP addresses, localhost, this machine's name and the host in `listen`.
    allowed_hosts: tuple[str, ...] = ()
    insecure: bool = False


@contextlib.asynccontextmanager
async def running(config: Config) -> AsyncIterator[TcpAddress]:
    if listening.check(config.listen, insecure=config.insecure):
        logs.logger("gateway").warning(listening.INSECURE_WARNING, address=str(config.listen))
    async with channels.connect(config.inventory) as channel:
        proxy = Proxy(channel, f"the inventory at {config.inventory}")
        hosts = (config.listen.host, socket.gethostname(), *config.allowed_hosts)
        server = _Server(
            uvicorn.Config(
                FrontDoor(_application(proxy), hosts),
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=_GRACE_SECONDS,
            )
        )
        sockets = listening.bind(config.listen)
        serving = asyncio.create_task(server.serve(sockets))
        try:
            yield TcpAddress(config.listen.host, sockets[0].getsockname()[1])
        finally:
            proxy.end_streams()
            server.should_exit = True
            await serving


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process handles signals, as it may run other services too."""
        yield


def _application(proxy: Proxy) -> Starlette:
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
            routing.Route("/healthz", functools.partial(constant, dump({"status": "ok"}))),
            routing.Route("/openapi.json", functools.partial(constant, dump(openapi.document(declared)))),
            *(
                routing.Route(
                    path, functools.partial(forward, verbs_by_path[path]), methods=verbs_by_path[path]
                )
                for path in paths
            ),
        ],
        exception_handlers=dict.fromkeys(
            (HTTPException, GpufleetError, ClientDisconnect, Exception), failures.handle
        ),
    )
    application.router.redirect_slashes = False
    return application
