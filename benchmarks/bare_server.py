"""The least grpc.aio server that answers GetInstanceInfo with the bytes in a file."""

import asyncio
import sys
from pathlib import Path

import grpc


async def serve(reply: bytes) -> None:
    async def get(_request: bytes, _context: object) -> bytes:
        return reply

    methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "GetInstanceInfo": grpc.unary_unary_rpc_method_handler(get)
    }
    handler = grpc.method_handlers_generic_handler("gpufleet.shim.v1.InstanceInfoService", methods)
    server = grpc.aio.server(handlers=[handler])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f'"address": "127.0.0.1:{port}"', flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]).read_bytes()))
