"""Runs a gRPC server with health checks and reflection, and stops it gracefully."""

import inspect
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from types import ModuleType
from typing import Any
from urllib.parse import quote

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from gpufleet_rpc import listening
from gpufleet_rpc.addresses import Address, TcpAddress
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_rpc.handlers import Context, Guard, Handlers
from gpufleet_rpc.request_counts import RequestCounts
from gpufleet_rpc.tls import ServerTls

MAX_REQUEST_BYTES = 2**20
_WRITE_GRACE_SECONDS = 5.0
_REPLY_GRACE_SECONDS = 0.1
_OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.keepalive_permit_without_calls", 1),
    # Frees the streams of a watcher that vanished.
    ("grpc.keepalive_time_ms", 300_000),
)


def by_descriptor(implementations: Mapping[ModuleType, object]) -> dict[ServiceDescriptor, object]:
    """Takes each implementation by the generated module of its service."""
    return {
        service: implementation
        for proto, implementation in implementations.items()
        for service in proto.DESCRIPTOR.services_by_name.values()
    }


@asynccontextmanager
async def serving(
    name: str,
    services: Mapping[ServiceDescriptor, object],
    guard: Guard,
    endpoints: Mapping[Address, ServerTls | None],
    counts: RequestCounts | None = None,
) -> AsyncIterator[list[Address]]:
    """Yields the addresses, with the real port in place of a port 0."""
    handlers = Handlers(name, guard, counts)
    server = grpc.aio.server(handlers=[handlers.of(*pair) for pair in services.items()], options=_OPTIONS)
    names = [service.full_name for service in services]
    process_health = health.aio.HealthServicer()
    for service_name in names:
        await process_health.set(service_name, health_pb2.HealthCheckResponse.SERVING)
    described = reflection.aio.ReflectionServicer([*names, health.SERVICE_NAME, reflection.SERVICE_NAME])
    standard: dict[Any, object] = {
        health_pb2_grpc.add_HealthServicer_to_server: process_health,
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server: described,
    }
    for add_to_server, servicer in standard.items():
        add_to_server(_Guarded(servicer, handlers), server)
    with ExitStack() as held:
        bound = [_listen(server, name, address, tls, held) for address, tls in endpoints.items()]
        await server.start()
        try:
            yield bound
        finally:
            await process_health.enter_graceful_shutdown()
            await handlers.finish_writes(_WRITE_GRACE_SECONDS)
            # A watch never ends by itself, so a long grace would always be used up.
            await server.stop(_REPLY_GRACE_SECONDS)


class _Guarded:
    """Puts the server's guard in front of one of gRPC's own servicers."""

    def __init__(self, servicer: Any, handlers: Handlers) -> None:
        self._servicer = servicer
        self._handlers = handlers

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._servicer, name)

        async def guarded(request: Any, context: Context) -> Any:
            async with self._handlers.admitting_read(name, context, is_stream=name != "Check"):
                if not inspect.isasyncgenfunction(method):
                    return await method(request, context)
                async for reply in method(request, context):
                    await context.write(reply)
                return None

        return guarded


def _listen(
    server: grpc.aio.Server, name: str, address: Address, tls: ServerTls | None, held: ExitStack
) -> Address:
    if tls is None:
        listening.check_plain(name, address)
    try:
        if isinstance(address, TcpAddress):
            target = str(address)
            port = server.add_secure_port(target, tls.for_grpc()) if tls else server.add_insecure_port(target)
            return TcpAddress(address.host, port)
        path = held.enter_context(address.short_path())
        umask = os.umask(0o077)
        try:
            server.add_insecure_port(f"unix:{quote(os.fsencode(path))}")
        finally:
            os.umask(umask)
        address.path.chmod(0o600)
        return address
    except (RuntimeError, OSError):
        raise FailedPreconditionError(f"Cannot listen on {address}: it is in use or not allowed.") from None
