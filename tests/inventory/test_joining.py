"""Mutual TLS between a real inventory and real shims."""

import asyncio
import contextlib
from datetime import timedelta

import grpc
import pytest
from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID
from grpc_health.v1 import health_pb2, health_pb2_grpc

from gpufleet.common.v1.usage_pb2 import AcceleratorUsage, Holder, Usage
from gpufleet.inventory.v1 import inventory_service_pb2 as api
from gpufleet.inventory.v1.ssh_pb2 import SshHop, SshHost
from gpufleet.shim.v1.certificate_service_pb2 import RenewCertificateRequest
from gpufleet.shim.v1.certificate_service_pb2_grpc import CertificateServiceStub
from gpufleet.shim.v1.instance_info_service_pb2 import GetInstanceInfoRequest, WatchInstanceInfoResponse
from gpufleet.shim.v1.instance_info_service_pb2_grpc import InstanceInfoServiceStub
from gpufleet_inventory.auth.authority import Authority
from gpufleet_inventory.hosts import dialing
from gpufleet_rpc import channels, keys, tls
from gpufleet_rpc.addresses import TcpAddress
from gpufleet_rpc.errors import FailedPreconditionError
from tests.support.joining import Host, when_refused
from tests.support.ports import free_address
from tests.support.services import info_of, online, refused
from tests.support.sshd import servers
from tests.support.waiting import eventually


@pytest.fixture
async def host(services, inventory):
    host = Host(services, "a")
    await host.join(inventory)
    await host.start()
    await inventory.when("a", online)
    return host


async def ask(host, inventory, identity):
    client = tls.ClientTls((inventory.state_dir / "keys/ca.crt").read_bytes(), identity, tls.SHIM_NAME)
    async with channels.connect(host.address, client) as channel:
        await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        return (await InstanceInfoServiceStub(channel).GetInstanceInfo(GetInstanceInfoRequest())).info


def client_identity(state_dir, lifetime=timedelta(days=1), name=tls.INVENTORY_NAME):
    key = keys.new_key()
    authority = Authority(state_dir, timedelta(days=1))
    authority.lifetime = lifetime
    certificate = authority._issue(key.public_key(), [x509.DNSName(name)], ExtendedKeyUsageOID.CLIENT_AUTH)
    return certificate.public_bytes(keys.PEM) + keys.private_pem(key)


def test_the_authority_works_on_a_python_without_memfd_create(tmp_path, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    with contextlib.closing(Authority(tmp_path, timedelta(days=1))) as authority:
        assert authority.server_tls.certificate.read_bytes() == (tmp_path / "keys/server.pem").read_bytes()


async def test_the_inventory_may_do_everything_on_a_joined_host(inventory, host):
    assert (await inventory.get("a")).info.hostname == "a"
    request = api.AcceptInstanceChangesRequest(name="a")
    assert not (await inventory.stub.AcceptInstanceChanges(request, metadata=inventory.admin)).accelerator_ids
    key = host.identity.tls.key.read_text().splitlines()[1].encode()
    assert not [
        path for path in inventory.state_dir.rglob("*") if path.is_file() and key in path.read_bytes()
    ]


async def test_a_shim_refuses_every_certificate_but_the_inventorys(services, inventory, host, tmp_path):
    other = Host(services, "b")
    await other.join(inventory)
    assert (await ask(host, inventory, client_identity(inventory.state_dir))).hostname == "a"
    for kind, identity in {
        "none": None,
        "foreign": client_identity(tmp_path / "foreign"),
        "expired": client_identity(inventory.state_dir, timedelta(hours=-1)),
        "another host's": other.identity.tls.certificate.read_bytes() + other.identity.tls.key.read_bytes(),
        "the server's": (inventory.state_dir / "keys/server.pem").read_bytes(),
        "another name": client_identity(inventory.state_dir, name=tls.SHIM_NAME),
    }.items():
        with pytest.raises(grpc.RpcError) as refusal:
            await ask(host, inventory, identity)
        assert refusal.value.code().name == (
            "PERMISSION_DENIED" if kind == "another name" else "UNAVAILABLE"
        ), kind
    async with refused("UNAVAILABLE"):
        await InstanceInfoServiceStub(host.shim.channel).GetInstanceInfo(GetInstanceInfoRequest())


async def test_the_inventory_refuses_a_shim_that_is_not_the_one_on_record(services, inventory, host):
    await host.shim.stop()
    other = Host(services, "b")
    await other.join(inventory)
    await other.start(host.address)
    assert (await when_refused(inventory, "a", "for another name or key")).info.hostname == "a"
    await other.shim.stop()
    await host.start(tls=False)
    await when_refused(inventory, "a", "does not speak TLS")


@pytest.mark.parametrize(
    ("kind", "words"), [("expired", "has expired"), ("foreign", "not from an authority")]
)
async def test_the_inventory_refuses_a_bad_certificate_until_the_host_joins_again(
    inventory, host, tmp_path, kind, words
):
    before = await inventory.get("a")
    await host.shim.stop()
    authority = Authority(
        inventory.state_dir if kind == "expired" else tmp_path / "foreign", timedelta(days=1)
    )
    authority.lifetime = timedelta(hours=-1 if kind == "expired" else 1)
    host.identity.renew(authority.certify_shim(before.certificate.public_key).pem)
    await host.start()
    await when_refused(inventory, "a", words)
    await host.join(inventory, instance_id=before.id, name="")
    assert (await inventory.when("a", online)).id == before.id


async def test_a_removed_host_is_trusted_no_longer(services, inventory, host):
    await inventory.remove("a")
    await Host(services, "successor").join(inventory, name="a", address=str(host.address))
    assert not (await when_refused(inventory, "a", "for another name or key")).HasField("info")


async def test_certificates_are_renewed_with_no_restart(services):
    inventory = await services.inventory(tls=True, certificate_lifetime=timedelta(seconds=6))
    inventory.stub.GetInstance = lambda request, get=inventory.stub.GetInstance: get(
        request, metadata=inventory.admin
    )
    host = Host(services, "a")
    first = (await host.join(inventory)).certificate
    await host.start()
    # A renewal takes a new connection, so this one proves certificates that are newer than the first.
    outlived = first.expire_time.seconds + 7
    await inventory.when("a", lambda each: each.certificate.expire_time.seconds >= outlived)
    async with channels.connect(inventory.address, inventory.tls) as channel:
        await health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), metadata=inventory.admin
        )


async def test_a_port_that_drops_packets_is_waited_for_once_and_then_tunnelled(
    services, inventory, monkeypatch
):
    monkeypatch.setattr(dialing, "DIRECT_SECONDS", 0.3)
    host, attempts = Host(services, "a"), []
    key = (
        await inventory.stub.GetPublicKeys(api.GetPublicKeysRequest(), metadata=inventory.admin)
    ).tunnel_key
    outside = TcpAddress("127.0.0.2", host.address.port)
    firewall = await asyncio.start_server(
        lambda _, writer: attempts.append(writer), outside.host, outside.port
    )
    with servers(services.folder) as sshd, contextlib.closing(firewall):
        await host.join(inventory, address=str(outside), ssh=SshHost(hops=[sshd(key).hop]))
        await host.start()
        await inventory.when("a", online)
        before = len(attempts)
        request = api.AcceptInstanceChangesRequest(name="a")
        await inventory.stub.AcceptInstanceChanges(request, metadata=inventory.admin)
        assert len(attempts) == before > 0
    for each in attempts:
        each.close()


async def test_a_host_whose_last_tunnel_has_closed_is_forgotten(services, inventory, host):
    dialer = dialing.Dialer(Authority(inventory.state_dir, timedelta(days=1)))
    name = (await inventory.get("a")).certificate.name
    with servers(services.folder) as sshd:
        hops = (sshd(dialer.tunnel_public_key()).hop,)
        route = dialing.Route(TcpAddress("127.0.0.2", host.address.port), name, hops)
        async with dialer.connect(route):
            async with dialer.connect(route):
                assert dialer._tunnels == {name: 2}
            assert dialer._tunnels == {name: 1}
    assert list(dialer._tunnels) == []


async def test_a_certificate_for_another_key_is_not_installed(services, inventory, host):
    other = Host(services, "b")
    await other.join(inventory)
    before = host.identity.tls.certificate.read_text()
    client = Authority(inventory.state_dir, timedelta(days=1)).client_tls(tls.SHIM_NAME)
    async with (
        channels.connect(host.address, client) as channel,
        refused("FAILED_PRECONDITION", "another host's"),
    ):
        request = RenewCertificateRequest(certificate=other.identity.tls.certificate.read_text())
        await CertificateServiceStub(channel).RenewCertificate(request)
    assert host.identity.tls.certificate.read_text() == before


async def test_bad_joins_change_nothing(services, inventory, host):
    other = Host(services, "b")
    for code, words, joining, fields in [
        ("ALREADY_EXISTS", "as a", host, {"name": "twin", "address": free_address()}),
        ("ALREADY_EXISTS", "named a", other, {"name": "a"}),
        ("NOT_FOUND", "no instance", other, {"instance_id": "absent"}),
        ("INVALID_ARGUMENT", "join request", other, {"certificate_request": "junk"}),
        ("INVALID_ARGUMENT", "host:port", other, {"address": "unix:/absent/shim.sock"}),
        ("INVALID_ARGUMENT", "blocks", other, {"blocks": 0}),
        ("INVALID_ARGUMENT", "host_key", other, {"ssh": SshHost(hops=[SshHop(hostname="127.0.0.1")])}),
    ]:
        async with refused(code, words):
            await joining.join(inventory, **fields)
    assert await inventory.names() == ["a"]


async def test_a_shim_that_has_not_joined_will_not_listen_beyond_loopback(services, tree):
    with pytest.raises(FailedPreconditionError, match=r"without TLS.*gpufleet join.*--insecure"):
        await services.shim(tree, TcpAddress("0.0.0.0", 0))


async def test_one_machine_under_two_addresses_is_counted_once(services, inventory):
    host = Host(services, "a")
    await inventory.add(host.address, "a")
    await inventory.add(f"unix:{host.identity.state_dir}/shim.sock", "b")
    await host.start(tls=False)

    async def twin():
        both = [await inventory.get(name) for name in "ab"]
        return next((each for each in both if "same machine" in each.status_message), None)

    second = await eventually(twin)
    assert not second.HasField("info")
    async with refused("ALREADY_EXISTS", "already added"):
        await inventory.add(f"localhost:{host.address.port}", "c")
    await inventory.remove("ab".replace(second.name, ""))
    assert (await inventory.when(second.name, online)).info.hostname == "a"


async def test_two_hosts_that_look_alike_stay_two(services, inventory):
    for name in "ab":
        host = Host(services, name)
        host.tree.add_host("DESKTOP", wsl=True)
        await host.start(tls=False)
        await inventory.when((await inventory.add(host.address)).name, online)
    assert await inventory.names() == ["DESKTOP", "DESKTOP-2"]


async def test_a_host_with_running_work_is_removed_only_by_force(services, inventory):
    usage = Usage(accelerators=[AcceleratorUsage(accelerator_id="nvidia-0", holders=[Holder(name="train")])])
    report = WatchInstanceInfoResponse(info=info_of(), usage=usage).SerializeToString()
    await inventory.add((await services.peer("watch", info=report)).address, "a")
    assert (await inventory.when("a", online)).usage == usage
    async with refused("FAILED_PRECONDITION", "--force"):
        await inventory.remove("a")
    await inventory.remove("a", force=True)
    assert await inventory.names() == []
