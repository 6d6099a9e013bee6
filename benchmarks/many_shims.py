"""A process of real shims over simulated hardware, each on a loopback address of its own.

It adds them to the inventory. Whenever all of them have sent a watcher their facts, it names the last one.
"""

import asyncio
import gc
import ipaddress
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import uvloop

from gpufleet.client import Client
from gpufleet_accelerators.settings import Settings
from gpufleet_rpc import keys, logs
from gpufleet_rpc.addresses import TcpAddress
from gpufleet_rpc.listening import Listen
from gpufleet_rpc.shim_identity import ShimIdentity
from gpufleet_shim import api, app
from gpufleet_sim import fleet

ALL_WATCHED = r"all watched, last ([0-9]+)\n"
_FIRST_ADDRESS = ipaddress.IPv4Address("127.74.0.0")
# In case the benchmark is killed.
_LIFE_SECONDS = 3600


@dataclass(frozen=True)
class Host:
    number: int

    @property
    def name(self) -> str:
        return f"host-{self.number:05}"

    def address(self, port: int) -> TcpAddress:
        return TcpAddress(str(_FIRST_ADDRESS + self.number), port)


def _telling_when_watched(count: int) -> type[api.InstanceInfo]:
    watched: set[str] = set()

    class InstanceInfo(api.InstanceInfo):
        async def WatchInstanceInfo(self, request: object) -> AsyncIterator[bytes]:
            reports = super().WatchInstanceInfo(request)
            yield await anext(reports)
            watched.add(name := self._monitor.state.info.hostname)
            if len(watched) == count:
                print("all watched, last", name.partition("-")[2], flush=True)
                watched.clear()
            async for report in reports:
                yield report

    return InstanceInfo


def _join(client: Client, name: str, address: TcpAddress, identity: ShimIdentity) -> None:
    request = keys.certificate_request(keys.load_or_make(identity.tls.key), identity.shim_id())
    identity.complete_join(client.join_instance(str(address), request, name=name).certificates)


async def serve(folder: Path, port: int, hosts: list[Host], *, joined: bool) -> None:
    originals = [model.build(folder / hosts[0].name / model.name).detect() for model in fleet.SERVERS]
    async with AsyncExitStack() as stack:
        stack.enter_context(mock.patch.object(api, "InstanceInfo", _telling_when_watched(len(hosts))))
        client = stack.enter_context(Client(timeout=120))
        for host in hosts:
            address, settings = host.address(port), Settings(folder / host.name, folder / host.name)
            if joined:
                await asyncio.to_thread(_join, client, host.name, address, ShimIdentity(settings.state_dir))
            config = app.Config(settings, Listen(address, tls=joined), refresh_seconds=_LIFE_SECONDS)
            hardware = fleet.copy_of(originals[host.number % len(originals)], host.name)
            await stack.enter_async_context(app.running(config, hardware))
            if not joined:
                await asyncio.to_thread(client.add_instance, str(address), name=host.name, simulated=True)
            # A real shim has a process to itself, and never waits for a collection of thousands of others.
            gc.freeze()
        await asyncio.Event().wait()


if __name__ == "__main__":
    signal.alarm(_LIFE_SECONDS)
    logs.configure("warning")
    port, first, stop, joined = map(int, sys.argv[2:])
    uvloop.run(serve(Path(sys.argv[1]), port, [*map(Host, range(first, stop))], joined=bool(joined)))
