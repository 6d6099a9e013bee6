"""The least two-hop grpc.aio relay. Without an address it is the far end, which makes or drops the bytes."""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Any

import grpc

from gpufleet_rpc.streams import CHUNK_BYTES

SERVICE = "Bare"


class FarEnd:
    async def down(self, count: bytes, _context: object) -> AsyncIterator[bytes]:
        chunk = bytes(CHUNK_BYTES)
        for _ in range(int(count)):
            yield chunk

    async def up(self, chunks: AsyncIterator[bytes], _context: object) -> bytes:
        return b"%d" % sum([len(chunk) async for chunk in chunks])


class Relay:
    def __init__(self, address: str) -> None:
        self._channel: Any = grpc.aio.insecure_channel(address)

    async def down(self, count: bytes, _context: object) -> AsyncIterator[bytes]:
        async for chunk in self._channel.unary_stream(f"/{SERVICE}/Down")(count):
            yield chunk

    async def up(self, chunks: AsyncIterator[bytes], _context: object) -> bytes:
        return bytes(await self._channel.stream_unary(f"/{SERVICE}/Up")(chunks))


async def serve(address: str = "") -> None:
    hop = Relay(address) if address else FarEnd()
    methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        "Down": grpc.unary_stream_rpc_method_handler(hop.down),
        "Up": grpc.stream_unary_rpc_method_handler(hop.up),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f'"address": "127.0.0.1:{port}"', flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
