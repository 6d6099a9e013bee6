"""Each scenario runs in a process of its own, whose heap nothing else touches."""

import asyncio
import email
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
from packaging.requirements import Requirement

from benchmarks.heap import Heap
from gpufleet_rpc import batch_leak, channels, lifecycle
from gpufleet_rpc.addresses import UnixAddress
from gpufleet_ssh import builds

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


def test_a_host_can_install_only_the_checked_releases():
    build = builds.this_build()
    metadata = email.message_from_bytes(build.files[f"gpufleet-{build.version}.dist-info/METADATA"])
    required = map(Requirement, metadata.get_all("Requires-Dist"))
    releases = [".".join(map(str, parts)) for parts in itertools.product(range(4), range(200), (0, 9))]
    allowed = {
        requirement.name: list(requirement.specifier.filter(releases))
        for requirement in required
        if requirement.name.startswith("grpcio")
    }
    checked = [release for release in releases if release.startswith(batch_leak.CHECKED_RELEASES)]
    assert allowed == dict.fromkeys(["grpcio", "grpcio-health-checking", "grpcio-reflection"], checked)


@pytest.mark.parametrize(("release", "warnings"), [(grpc.__version__, 0), ("9.0.0", 1)])
def test_an_unchecked_release_gets_a_warning(release, warnings):
    program = (
        f"import grpc; grpc.__version__ = {release!r}\n"
        "from gpufleet_rpc import batch_leak, logs; logs.configure('warning'); batch_leak.mend()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (done.stderr.count("leak is not patched"), done.stderr.count(release)) == (warnings, warnings)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lifecycle.run(functools.partial(measure, globals()[sys.argv[1]], Path(folder)))
