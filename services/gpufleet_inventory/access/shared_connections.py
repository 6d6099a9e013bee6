"""Lets the calls that reach one shim at the same time share a connection."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_inventory.hosts.dialing import Dialer, Route
from gpufleet_inventory.hosts.shim_client import ShimClient
from gpufleet_rpc import lifecycle
from gpufleet_rpc.errors import UnavailableError


class _Shared:
    """A connection that a task of its own holds, as the call that asked for it first may end first."""

    def __init__(self, dialer: Dialer, route: Route) -> None:
        self.route, self.users = route, 0
        self.opened = asyncio.Future[ShimClient | Exception]()
        self.holding = lifecycle.spawn(self._hold(dialer))

    async def _hold(self, dialer: Dialer) -> None:
        async with contextlib.AsyncExitStack() as stack:
            try:
                self.opened.set_result(await stack.enter_async_context(dialer.connect(self.route)))
            except Exception as error:
                self.opened.set_result(error)
            await asyncio.Event().wait()


class SharedConnections:
    """A browser opens dozens of connections at once, and an SSH server refuses that many logins."""

    def __init__(self, dialer: Dialer) -> None:
        self._dialer = dialer
        self._by_host: dict[str, _Shared] = {}

    @contextlib.asynccontextmanager
    async def connect(self, host: Instance) -> AsyncIterator[ShimClient]:
        route, shared = Route.to(host), self._by_host.get(host.id)
        if shared is None or shared.route != route:
            shared = self._by_host[host.id] = _Shared(self._dialer, route)
        shared.users += 1
        try:
            if isinstance(shim := await asyncio.shield(shared.opened), Exception):
                self._retire(host, shared)
                raise shim
            yield shim
        except UnavailableError:
            self._retire(host, shared)
            raise
        finally:
            shared.users -= 1
            if not shared.users:
                self._retire(host, shared)
                await lifecycle.cancel(shared.holding)

    def _retire(self, host: Instance, shared: _Shared) -> None:
        if self._by_host.get(host.id) is shared:
            del self._by_host[host.id]
