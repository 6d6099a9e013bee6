"""Exits 0 if the service at an address is serving: `host:port` or `unix:PATH` for gRPC, or an https URL.

Over TLS, gRPC's health service needs a token, which the probes of Docker and Kubernetes cannot send.
"""

import ssl
import sys
import urllib.request

from grpc_health.v1 import health_pb2, health_pb2_grpc

from gpufleet_rpc import channels, defaults
from gpufleet_rpc.addresses import parse_address
from gpufleet_rpc.errors import GpufleetError
from gpufleet_rpc.tls import Trust

_SECONDS = 8


def check_grpc(target: str) -> None:
    address, state_dir = parse_address(target), defaults.state_dir()
    tls = Trust(state_dir).choose(address)
    token = (state_dir / defaults.ADMIN_TOKEN).read_text().strip() if tls else None
    metadata = (("authorization", f"Bearer {token}"),) if token else ()
    with channels.connect_blocking(address, tls) as channel, channels.explained(target):
        check = health_pb2_grpc.HealthStub(channel).Check  # type: ignore[attr-defined]
        reply = check(health_pb2.HealthCheckRequest(), _SECONDS, metadata)
    if reply.status != reply.SERVING:
        sys.exit(f"{target} is stopping.")


def check_https(url: str) -> None:
    tls = ssl.create_default_context(cafile=defaults.state_dir() / defaults.AUTHORITY)
    no_proxy = urllib.request.ProxyHandler({})
    urllib.request.build_opener(no_proxy, urllib.request.HTTPSHandler(context=tls)).open(url, None, _SECONDS)


if __name__ == "__main__":
    [_, where] = sys.argv
    try:
        (check_https if where.startswith("https://") else check_grpc)(where)
    except (GpufleetError, OSError) as error:
        sys.exit(str(error))
