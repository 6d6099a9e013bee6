"""What every request passes: the Host check, the request id, the log and the count."""

import ipaddress
import re
import time
from collections.abc import Iterable

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpufleet_gateway import failures
from gpufleet_rpc import logs, request_ids
from gpufleet_rpc.errors import PermissionDeniedError, quoted
from gpufleet_rpc.request_counts import OTHER, RequestCounts

_ALWAYS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}

log = logs.logger("gateway")


class FrontDoor:
    def __init__(self, app: ASGIApp, allowed_hosts: Iterable[str], counts: RequestCounts) -> None:
        self._app = app
        self._counts = counts
        self._allowed_hosts = {"localhost", *(host.lower() for host in allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        headers = Headers(scope=scope)
        request_id = request_ids.adopt(headers.get(request_ids.HEADER))

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update({**_ALWAYS, request_ids.HEADER: request_id})
                self._counts.record(_route(scope), str(message["status"]), time.perf_counter() - started)
                routine = scope["method"] == "GET" and message["status"] < 400
                (log.debug if routine else log.info)(
                    "request", method=scope["method"], path=scope["path"][:300], status=message["status"]
                )
            await send(message)

        host = re.sub(r":[0-9]*$", "", headers.get("host", "localhost")).lower()
        app = self._app if self._is_allowed(host) else failures.response(_wrong_host(host))
        await app(scope, receive, send_with_headers)

    def _is_allowed(self, host: str) -> bool:
        """A web page can point its own name at this port, but it cannot claim an IP address."""
        try:
            ipaddress.ip_address(host.strip("[]"))
        except ValueError:
            return host in self._allowed_hosts
        return True


def _route(scope: Scope) -> str:
    """As it was declared, such as `GET /v1/instances/{name}`, so that callers cannot make up labels."""
    route = scope.get("route")
    is_declared = route is not None and scope["method"] in (getattr(route, "methods", None) or ())
    return f"{scope['method']} {scope['route'].path}" if is_declared else OTHER


def _wrong_host(host: str) -> PermissionDeniedError:
    return PermissionDeniedError(
        f"This gateway does not answer to the name {quoted(host)}. If it should, start it with --allow-host."
    )
