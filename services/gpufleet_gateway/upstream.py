"""The gateway's connection to the inventory."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager

import grpc

from gpufleet_rpc import channels
from gpufleet_rpc.addresses import Address
from gpufleet_rpc.errors import UnavailableError
from gpufleet_rpc.tls import ClientTls, Trust


class Upstream:
    """Provides the gRPC channel to the inventory.

    After a failure it checks again whether the inventory uses TLS, which a restart may have changed.
    """

    def __init__(self, address: Address, trust: Trust, stack: AsyncExitStack) -> None:
        self._address = address
        self._trust = trust
        self._stack = stack
        self._channels: dict[ClientTls | None, grpc.aio.Channel] = {}
        self._working: grpc.aio.Channel | None = None

    async def channel(self) -> grpc.aio.Channel:
        if self._working is None:
            tls = await asyncio.to_thread(self._trust.choose, self._address)
            if tls not in self._channels:
                self._channels[tls] = await self._stack.enter_async_context(
                    channels.connect(self._address, tls)
                )
            self._working = self._channels[tls]
        return self._working

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            with channels.explained(f"the inventory at {self._address}"):
                yield
        except UnavailableError:
            self._working = None
            raise
