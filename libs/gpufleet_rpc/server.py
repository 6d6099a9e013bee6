"""A gRPC server with health and reflection, from its start to a clean stop."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from urllib.parse import quote

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from gpufleet_rpc import listening, logs
from gpufleet_rpc.addresses import Address, TcpAddress
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_rpc.handlers import Guard, Handlers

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


@asynccontextmanager
async def serving(
    name: str,
    services: Mapping[ServiceDescriptor, object],
    guard: Guard,
    addresses: Sequence[Address],
    *,
    insecure: bool = False,
) -> AsyncIterator[list[Address]]:
    """Yields the addresses, with the real port in place of a port 0."""
    handlers = Handlers(name, guard)
    server = grpc.aio.server(handlers=[handlers.of(*each) for each in services.items()], options=_OPTIONS)
    names = [service.full_name for service in services]
    process_health = health.aio.HealthServicer()
    for each in names:
        await process_health.set(each, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(process_health, server)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    with ExitStack() as held:
        bound = [_listen(server, name, address, insecure, held) for address in addresses]
        await server.start()
        try:
            yield bound
        finally:
            await process_health.enter_graceful_shutdown()
            await handlers.finish_writes(_WRITE_GRACE_SECONDS)
            # A watch never ends by itself, so a long grace would always be used up.
            await server.stop(_REPLY_GRACE_SECONDS)


def _listen(server: grpc.aio.Server, name: str, address: Address, insecure: bool, held: ExitStack) -> Address:
    if listening.check(address, insecure=insecure):
        logs.logger(name).warning(listening.INSECURE_WARNING, address=str(address))
    try:
        if isinstance(address, TcpAddress):
            return TcpAddress(address.host, server.add_insecure_port(str(address)))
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
