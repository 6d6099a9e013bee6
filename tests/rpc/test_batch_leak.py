"""Each scenario runs in a process of its own, whose heap nothing else touches."""

import asyncio
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import pytest

from benchmarks.heap import Heap
from gpufleet_rpc import channels, lifecycle
from gpufleet_rpc.addresses import UnixAddress

TIMES = 200
# The least that gRPC loses is 96 bytes.
MAX_BYTES_A_TIME = 40


async def refused_watch(_channel, folder):
    async with channels.connect(UnixAddress(folder / "absent.sock")) as channel:
        with pytest.raises(grpc.RpcError):
            await channel.unary_stream("/test/Watch")(b"").read()


async def dropped_watch(channel, _folder):
    call = channel.unary_stream("/test/Watch")(b"")
    assert await call.read() == b"first"
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(call.read(), 0.001)


async def abandoned_call(channel, _folder):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(channel.unary_unary("/test/Hang")(b""), 0.002)


async def measure(scenario, folder, stack):
    async def watch(_request, context):
        await context.write(b"first")
        await hang()

    async def hang(*_):
        await asyncio.Event().wait()

    methods = {
        "Watch": grpc.unary_stream_rpc_method_handler(watch),
        "Hang": grpc.unary_unary_rpc_method_handler(hang),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("test", methods)])
    server.add_insecure_port(f"unix:{folder}/s")
    await server.start()
    stack.push_async_callback(server.stop, 0)
    channel = await stack.enter_async_context(channels.connect(UnixAddress(folder / "s")))
    sizes = []
    for _ in range(6):
        for _ in range(TIMES):
            await scenario(channel, folder)
        await asyncio.sleep(0.05)
        sizes.append(Heap.now().malloc_mb * 1e6)
    # A table may grow or shrink in one stretch, but a leak shows in all.
    print(statistics.median(after - before for before, after in itertools.pairwise(sizes)) / TIMES)
    raise asyncio.CancelledError


@pytest.mark.parametrize("scenario", [refused_watch, dropped_watch, abandoned_call])
def test_a_call_that_ends_badly_leaves_nothing_behind(scenario):
    command = [sys.executable, "-m", __name__, scenario.__name__]
    # glibc counts what its threads keep for reuse as in use.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert (float(done.stdout) < MAX_BYTES_A_TIME, done.stderr) == (True, ""), done.stdout


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lifecycle.run(functools.partial(measure, globals()[sys.argv[1]], Path(folder)))
