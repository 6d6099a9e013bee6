"""The least grpc.aio program that holds a watch on each shim in a file, with the inventory's event loop."""

import asyncio
import sys
from pathlib import Path
from typing import Any

import grpc
import uvloop

_WATCH = "/gpufleet.shim.v1.InstanceInfoService/WatchInstanceInfo"
# More at once would only make it slower and larger.
_CONNECTING_AT_ONCE = 100


async def follow(addresses: list[str], keys: Path | None) -> None:
    options: list[tuple[str, int | str]] = [("grpc.enable_http_proxy", 0)]
    if keys:
        identity = (keys / "client.pem").read_bytes()
        credentials = grpc.ssl_channel_credentials((keys / "ca.crt").read_bytes(), identity, identity)
        options += [("grpc.ssl_target_name_override", "shim.gpufleet.internal")]
    turns, answered = asyncio.Semaphore(_CONNECTING_AT_ONCE), asyncio.Barrier(len(addresses) + 1)

    async def watch(address: str) -> None:
        async with turns:
            channel: Any = (
                grpc.aio.secure_channel(address, credentials, options)
                if keys
                else grpc.aio.insecure_channel(address, options)
            )
            call = channel.unary_stream(_WATCH)(b"")
            await call.read()
        await answered.wait()
        await call.read()

    async with asyncio.TaskGroup() as watches:
        for address in addresses:
            watches.create_task(watch(address))
        await answered.wait()
        print("following", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(follow(Path(sys.argv[1]).read_text().split(), Path(sys.argv[2]) if sys.argv[2:] else None))
