import asyncio
import socket
import stat
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from gpufleet.shim.v1 import instance_info_service_pb2 as api
from gpufleet.shim.v1.instance_info_service_pb2_grpc import InstanceInfoServiceStub
from gpufleet_rpc import channels
from gpufleet_rpc.addresses import TcpAddress, UnixAddress
from gpufleet_rpc.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    UnavailableError,
    UnimplementedError,
)
from gpufleet_rpc.handlers import Deferred
from gpufleet_rpc.listening import Listen
from gpufleet_rpc.server import serving
from tests.support.services import ANY_PORT, completed, refused

SERVICE = api.DESCRIPTOR.services_by_name["InstanceInfoService"]


def serve(address, implementation=None):
    return serving("test", {SERVICE: completed(SERVICE, implementation)}, lambda _call: None, {address: None})


async def is_serving(address, service=""):
    async with channels.connect(address) as channel:
        reply = await health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
    return reply.status == reply.SERVING


async def test_two_servers_never_share_an_address(tmp_path):
    for wanted in (ANY_PORT, UnixAddress(tmp_path / "s")):
        async with serve(wanted) as [address]:
            with pytest.raises(FailedPreconditionError, match="already in use"):
                async with serve(address):
                    pass
            assert await is_serving(address, SERVICE.full_name)


async def test_a_servicer_that_lacks_a_method_does_not_start():
    with pytest.raises(
        NotImplementedError, match=r"GetInstanceInfo.* of gpufleet.shim.v1.InstanceInfoService"
    ):
        async with serving("test", {SERVICE: object()}, lambda _call: None, {ANY_PORT: None}):
            pass


async def test_a_deferred_servicer_is_made_once_and_at_its_first_call():
    made = []

    async def answer(_request):
        return api.GetInstanceInfoResponse()

    def make():
        made.append(SimpleNamespace(GetInstanceInfo=answer))
        return (object(), *made)

    async with (
        serving("test", {SERVICE: Deferred(make)}, lambda _call: None, {ANY_PORT: None}) as [address],
        channels.connect(address) as channel,
    ):
        assert (await is_serving(address, SERVICE.full_name), made) == (True, [])
        ask = InstanceInfoServiceStub(channel).GetInstanceInfo
        await asyncio.gather(*(ask(api.GetInstanceInfoRequest()) for _ in range(5)))
    assert len(made) == 1


async def test_a_port_that_allows_sharing_is_not_shared():
    with (
        socket.create_server(("127.0.0.1", 0), reuse_port=True) as other,
        pytest.raises(FailedPreconditionError, match="already in use"),
    ):
        async with serve(TcpAddress("localhost", other.getsockname()[1])):
            pass


def test_beyond_loopback_needs_tls_or_insecure():
    everywhere = TcpAddress("0.0.0.0", 0)
    assert Listen(everywhere).needs_tls()
    assert Listen(everywhere, tls=True, insecure=True).needs_tls()
    assert not Listen(everywhere, insecure=True).needs_tls()
    assert not Listen(ANY_PORT).needs_tls()


async def test_a_socket_is_private_and_may_lie_deep_in_odd_folders(tmp_path):
    for folder in (tmp_path / "a?b#c %41", tmp_path / ("deep" * 40)):
        folder.mkdir()
        async with serve(UnixAddress(folder / "shim.sock")) as [address]:
            assert await is_serving(address)
            assert stat.S_IMODE(address.path.stat().st_mode) == 0o600


async def test_a_file_is_not_replaced_by_a_socket(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(FailedPreconditionError, match="not a socket"):
        async with serve(UnixAddress(tmp_path / "notes")):
            pass
    assert (tmp_path / "notes").read_text() == "mine"


async def test_a_crash_tells_the_caller_nothing_but_the_request_id():
    class Crashing:
        async def GetInstanceInfo(self, _request):
            raise KeyError("secret")

    async with serve(ANY_PORT, Crashing()) as [address], channels.connect(address) as channel:
        call = InstanceInfoServiceStub(channel).GetInstanceInfo(
            api.GetInstanceInfoRequest(), metadata=(("x-request-id", "r-17"),)
        )
        async with refused("INTERNAL", "r-17"):
            await call
        assert "secret" not in await call.details()


async def test_a_write_ends_although_its_caller_hangs_up(capsys):
    started, proceed, finished = asyncio.Event(), asyncio.Event(), asyncio.Event()

    class Slow:
        async def AcceptChanges(self, _request):
            started.set()
            await proceed.wait()
            finished.set()
            raise FailedPreconditionError("The disk is full.")

    async with serve(ANY_PORT, Slow()) as [address], channels.connect(address) as channel:
        call = InstanceInfoServiceStub(channel).AcceptChanges(api.AcceptChangesRequest())
        await started.wait()
        call.cancel()
        asyncio.get_running_loop().call_later(0.3, proceed.set)
    assert finished.is_set()
    assert "The disk is full." in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("code", "details", "expected"),
    [
        ("CANCELLED", "CANCELLED", "UNAVAILABLE"),
        ("UNKNOWN", "Stream removed", "UNAVAILABLE"),
        ("INTERNAL", "The server failed.", "INTERNAL"),
    ],
)
def test_a_call_that_a_stopping_server_drops_may_be_repeated(code, details, expected):
    failure = grpc.aio.AioRpcError(grpc.StatusCode[code], grpc.aio.Metadata(), grpc.aio.Metadata(), details)
    assert channels.explain(failure, "the inventory").code == expected


async def test_a_proxy_variable_does_not_capture_a_channel(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
    monkeypatch.delenv("no_proxy", raising=False)
    async with serve(ANY_PORT) as [address]:
        assert await is_serving(address)


@pytest.mark.parametrize(
    "error",
    [
        UnavailableError("The database failed: Connection refused."),
        DeadlineExceededError("gpu-7 has not answered. Repeat the request."),
        UnimplementedError("The shim on gpu-7 does not know this request."),
    ],
    ids=lambda error: error.code,
)
async def test_what_a_server_says_of_another_is_not_taken_for_its_own_failure(error):
    class Relaying:
        async def GetInstanceInfo(self, _request):
            raise error

    async with serve(ANY_PORT, Relaying()) as [address], channels.connect(address) as channel:
        with pytest.raises(type(error)) as raised, channels.explained("the inventory"):
            await InstanceInfoServiceStub(channel).GetInstanceInfo(api.GetInstanceInfoRequest())
    assert str(raised.value) == str(error)
