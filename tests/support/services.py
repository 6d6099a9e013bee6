"""Real services inside the test's own event loop, and peers of other ages."""

import asyncio
import contextlib
from types import SimpleNamespace

import grpc
import httpx
from grpc_health.v1 import health, health_pb2_grpc

from gpufleet.common.v1.accelerator_pb2 import Accelerator, GpuDriver
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.inventory.v1 import inventory_service_pb2 as api
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE as ONLINE
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_UNREACHABLE as UNREACHABLE
from gpufleet.inventory.v1.inventory_service_pb2_grpc import InventoryServiceStub
from gpufleet.shim.v1.instance_info_service_pb2 import GetInstanceInfoResponse, WatchInstanceInfoResponse
from gpufleet_accelerators.settings import Settings
from gpufleet_gateway import app as gateway
from gpufleet_inventory import app as inventory
from gpufleet_rpc import channels, lifecycle
from gpufleet_rpc.addresses import TcpAddress
from gpufleet_rpc.errors import UnimplementedError
from gpufleet_rpc.listening import Listen
from gpufleet_rpc.tls import ClientTls, Trust
from gpufleet_shim import app as shim
from tests.support.ports import free_port
from tests.support.waiting import eventually

ANY_PORT = TcpAddress("127.0.0.1", 0)


def _free_address():
    return TcpAddress("127.0.0.1", free_port())


def info_of(vendor="nvidia", name="H100", driver="570.86.15", count=1, hostname="peer"):
    return InstanceInfo(
        hostname=hostname,
        accelerators=[Accelerator(id=f"{vendor}-{n}", vendor=vendor, name=name) for n in range(count)],
        drivers=[GpuDriver(vendor=vendor, version=driver)] if driver else [],
    )


def unknown_field(number=999):
    """A varint field that only a newer release knows."""
    return bytes([(number << 3) & 0x7F | 0x80, number >> 4, 42])


def completed(service, part):
    """The part, with the service's other methods as stand-ins that refuse."""

    def refuse(_request):
        raise UnimplementedError("This server lacks that method.")

    lacking = (method.name for method in service.methods if not hasattr(part, method.name))
    return part, SimpleNamespace(**dict.fromkeys(lacking, refuse))


class Running:
    def __init__(self, stack, address):
        self.stack, self.address = stack, address

    async def stop(self):
        await self.stack.aclose()


class Inventory(Running):
    def use(self, channel, state_dir):
        self.channel, self.stub = channel, InventoryServiceStub(channel)
        self.state_dir, self.token = state_dir, (state_dir / "admin.token").read_text().strip()
        self.admin = (("authorization", f"Bearer {self.token}"),)

    async def instances(self, **fields):
        request = api.ListInstancesRequest(**{"page_size": 1000} | fields)
        return list((await self.stub.ListInstances(request, wait_for_ready=True)).instances)

    async def add(self, address, name="", **fields):
        request = api.AddInstanceRequest(address=str(address), name=name, **fields)
        return (await self.stub.AddInstance(request, metadata=self.admin)).instance

    async def remove(self, name, **fields):
        await self.stub.RemoveInstance(api.RemoveInstanceRequest(name=name, **fields), metadata=self.admin)

    async def get(self, name):
        return (await self.stub.GetInstance(api.GetInstanceRequest(name=name))).instance

    async def names(self, **fields):
        return [
            each.name
            for each in (await self.stub.ListInstances(api.ListInstancesRequest(**fields))).instances
        ]

    async def when(self, name, condition):
        async def check():
            return instance if condition(instance := await self.get(name)) else None

        return await eventually(check)


class Peer(Running):
    """A shim of another release: a plain gRPC server with just the methods named in `serves`."""

    def __init__(self, serves, info):
        self.serves, self.calls, self._info, self._changed = set(serves), [], info, lifecycle.Signal()

    def report(self, info):
        self._info = info
        self._changed.notify()

    def service(self, details):
        method = details.method.rpartition("/")[2]
        self.calls.append(method)
        if method == "GetInstanceInfo" and "get" in self.serves:
            return grpc.unary_unary_rpc_method_handler(self._get)
        if method == "WatchInstanceInfo" and "watch" in self.serves:
            return grpc.unary_stream_rpc_method_handler(self._watch)
        return None

    async def _get(self, _request, _context):
        return await self._reply(GetInstanceInfoResponse)

    async def _watch(self, _request, _context):
        while True:
            sent = self._info
            yield await self._reply(WatchInstanceInfoResponse)
            if sent is self._info:
                await self._changed.wait()

    async def _reply(self, kind):
        if "hang" in self.serves:
            await asyncio.Event().wait()
        return self._info if isinstance(self._info, bytes) else kind(info=self._info).SerializeToString()


class Services:
    def __init__(self, folder, stack, database_url=None):
        self.folder, self._stack, self.database_url = folder, stack, database_url

    async def _own_stack(self):
        return await self._stack.enter_async_context(contextlib.AsyncExitStack())

    async def shim(self, tree, listen=None, refresh=0.05, tls=False, processes=False, **settings):
        stack, state_dir = await self._own_stack(), self.folder / f"shim-{tree.root.name}"
        config = shim.Config(
            Settings(tree.root, state_dir, **settings),
            Listen(listen or _free_address(), tls),
            refresh,
            processes=processes,
        )
        running = Running(stack, await stack.enter_async_context(shim.running(config)))
        running.state_dir = state_dir
        running.channel = await stack.enter_async_context(channels.connect(running.address))
        return running

    async def inventory(self, listen=None, tls=False, **options):
        stack, state_dir = await self._own_stack(), self.folder / "state"
        config = inventory.Config(
            state_dir, Listen(listen or _free_address(), tls), **{"database_url": self.database_url} | options
        )
        address = await stack.enter_async_context(inventory.running(config))
        running = Inventory(stack, address)
        running.tls = ClientTls((state_dir / "keys/ca.crt").read_bytes()) if tls else None
        running.use(await self._stack.enter_async_context(channels.connect(address, running.tls)), state_dir)
        return running

    async def gateway(self, inventory_address, tls=False, **config):
        stack = await self._own_stack()
        serving = gateway.running(
            gateway.Config(Listen(ANY_PORT, tls), inventory_address, Trust(self.folder / "state"), **config)
        )
        running = Running(stack, await stack.enter_async_context(serving))
        client = httpx.AsyncClient(base_url=f"http://{running.address}", trust_env=False, timeout=60)
        running.http = await self._stack.enter_async_context(client)
        return running

    async def peer(self, *serves, info=None, listen=None):
        peer = Peer(serves, info or info_of())
        server = await self.plain_server(peer, listen=listen, with_health="no-health" not in serves)
        peer.stack, peer.address = server.stack, server.address
        return peer

    async def plain_server(self, handler, listen=None, with_health=True):
        stack, server = await self._own_stack(), grpc.aio.server(handlers=[handler])
        if with_health:
            health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
        listen = listen or _free_address()
        port = server.add_insecure_port(str(listen))
        address = TcpAddress(listen.host, port) if isinstance(listen, TcpAddress) else listen
        await server.start()
        stack.push_async_callback(server.stop, None)
        return Running(stack, address)


@contextlib.asynccontextmanager
async def refused(code, words=""):
    try:
        yield
    except grpc.aio.AioRpcError as error:
        assert (error.code().name, words in error.details()) == (code, True), error.details()
    else:
        raise AssertionError(f"no {code}")


def online(instance):
    return instance.status == ONLINE


def unreachable(instance):
    return instance.status == UNREACHABLE
