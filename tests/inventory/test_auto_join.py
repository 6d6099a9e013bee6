"""Hosts that join by themselves, with the real command, inventory and shims."""

import asyncio
import json
import shutil
from datetime import timedelta

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from gpufleet.inventory.v1 import inventory_service_pb2 as api
from gpufleet_gateway import routes
from gpufleet_inventory.auth.authority import Authority
from gpufleet_rpc import keys
from gpufleet_rpc.addresses import parse_address
from gpufleet_rpc.errors import InvalidArgumentError
from gpufleet_rpc.shim_identity import ShimIdentity
from gpufleet_sim.nvidia import add_nvidia
from tests.support.joining import Host, when_refused
from tests.support.ports import free_address
from tests.support.services import online, refused

SECRET = "5" * 32
JOINER = (("authorization", f"Bearer {SECRET}"),)


@pytest.fixture
async def inventory(services, monkeypatch):
    monkeypatch.setattr("gpufleet_inventory.hosts.watching.LONGEST_RETRY_SECONDS", 0.2)
    running = await services.inventory(tls=True, join_token=SECRET)
    get = running.stub.GetInstance
    running.stub.GetInstance = lambda request: get(request, metadata=running.admin)
    return running


@pytest.fixture
def join(run, inventory):
    async def invoke(host, *flags, status=0, **variables):
        variables = {
            "GPUFLEET_STATE_DIR": str(host.identity.state_dir),
            "GPUFLEET_CA_CERT": str(inventory.state_dir / "keys/ca.crt"),
            "GPUFLEET_TOKEN": SECRET,
        } | variables
        return await run(
            "join", "auto", host.address, "--name", host.name, *flags, status=status, **variables
        )

    return invoke


@pytest.fixture
async def host(services, inventory, join):
    host = Host(services, "a")
    add_nvidia(host.tree, count=1)
    assert (await join(host, "--fleet", "lab")).stdout == "Joined as a.\n"
    await host.start()
    host.id = (await inventory.when("a", online)).id
    return host


async def fleet(run):
    listed = json.loads((await run("fleet", "-o", "json")).stdout).get("instances", ())
    return {each["name"]: (each["id"], each["fleet"], each["address"]) for each in listed}


async def test_a_host_stays_one_instance_at_a_new_address(inventory, run, join, host):
    allocation = json.loads((await run("allocate", "--gpu", "1", "-o", "json")).stdout)
    await host.shim.stop()
    host.address, host.name = parse_address(free_address()), "renamed"
    assert json.loads((await join(host, "-o", "json")).stdout)["instance_id"] == host.id
    await host.start()
    await inventory.when("a", online)
    assert await fleet(run) == {"a": (host.id, "lab", str(host.address))}
    await run("release", allocation["id"])


async def test_an_expired_certificate_is_replaced(inventory, join, host):
    authority = Authority(inventory.state_dir, timedelta(days=1))
    authority.lifetime = timedelta(hours=-1)
    await host.shim.stop()
    host.identity.renew(authority.certify_shim((await inventory.get("a")).certificate.public_key).pem)
    await host.start()
    await when_refused(inventory, "a", "certificate")
    await join(host)
    assert (await inventory.when("a", online)).id == host.id


async def test_a_join_that_died_before_it_stored_the_reply_is_repeated(
    services, inventory, run, join, monkeypatch
):
    host = Host(services, "a")
    with monkeypatch.context() as patch:
        patch.setattr(ShimIdentity, "complete_join", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await join(host)
    before = await fleet(run)
    await join(host)
    await host.start()
    await inventory.when("a", online)
    assert await fleet(run) == before


async def test_a_host_that_lost_its_state_is_a_new_instance(inventory, run, join, host):
    await host.shim.stop()
    shutil.rmtree(host.identity.state_dir)
    assert (await join(host)).stdout == "Joined as a-2.\n"
    await host.start()
    assert (await inventory.when("a-2", online)).id != host.id
    await when_refused(inventory, "a", "another name or key")
    await run("host", "rm", "a")
    assert (await join(host)).stdout == "Joined as a-2.\n"


async def test_a_host_that_lost_its_state_keeps_its_cordons(inventory, run, join, host):
    await run("host", "cordon", "a", "--gpu", "0", "--reason", "fan")
    await host.shim.stop()
    shutil.rmtree(host.identity.state_dir)
    await join(host)
    await host.start()
    new = await inventory.when("a-2", online)
    assert "shim_identity_changed" in [problem.code for problem in new.info.problems]
    await run("allocate", "--gpu", "1", status=1)
    assert "gpufleet host rm --force a" in (await run("host", "adopt", "a-2", status=1)).stderr
    await run("host", "rm", "--force", "a")
    await run("host", "adopt", "a-2")
    adopted = await inventory.get("a-2")
    assert (adopted.HasField("former_shim"), adopted.usage.accelerators[0].cordon_reason) == (False, "fan")


async def test_a_joiner_cannot_take_over_another_host(services, inventory, run, join, host):
    before, stranger = await inventory.get("a"), keys.new_key()
    elsewhere, own_key = parse_address(free_address()), keys.load_or_make(host.identity.tls.key)

    async def ask(pem, **fields):
        request = api.AutoJoinInstanceRequest(address=str(elsewhere), certificate_request=pem, **fields)
        return await inventory.stub.AutoJoinInstance(request, metadata=JOINER)

    async with refused("PERMISSION_DENIED", "gpufleet host rm a"):
        await ask(keys.certificate_request(stranger, before.shim_id, elsewhere))
    for address in (None, host.address):
        async with refused("INVALID_ARGUMENT", "join auto"):
            await ask(keys.certificate_request(own_key, before.shim_id, address))
    for number, name in enumerate((before.name, before.id)):
        reply = await ask(keys.certificate_request(keys.new_key(), str(number) * 32, elsewhere), name=name)
        assert reply.name == f"{name}-2"
    assert await inventory.get("a") == before


async def test_a_host_whose_id_has_changed_stays_the_same_instance(inventory, join, host):
    before = await inventory.get("a")
    await host.shim.stop()
    # The id is a digest of this file and /etc/machine-id.
    (host.identity.state_dir / "shim.id").write_text("0" * 32)
    assert (await join(host)).stdout == "Joined as a.\n"
    await host.start()
    assert (
        await inventory.when("a", lambda now: online(now) and now.shim_id != before.shim_id)
    ).id == host.id


async def test_a_host_that_never_joined_cannot_be_claimed(services, inventory, run, join):
    host = Host(services, "a")
    await host.start(tls=False)
    await run("host", "add", host.address)
    assert "has the id of a" in (await join(host, status=1)).stderr


async def test_a_join_token_may_do_nothing_else(inventory):
    methods = [each for service in routes.inventory_services() for each in service.methods]
    for method in (each for each in methods if each.name != "AutoJoinInstance"):
        call = inventory.channel.unary_stream(f"/{method.containing_service.full_name}/{method.name}")
        async with refused("PERMISSION_DENIED", "may only join"):
            await call(b"", metadata=JOINER).read()
    async with refused("PERMISSION_DENIED"):
        await health_pb2_grpc.HealthStub(inventory.channel).Check(
            health_pb2.HealthCheckRequest(), metadata=JOINER
        )


async def test_tokens_that_may_join_and_those_that_may_not(services, run, join):
    host = Host(services, "a")
    reader = (await run("token", "create", "reader")).stdout.strip()
    joiner = (await run("token", "create", "rack-1", "--role", "join")).stdout.strip()
    assert "join token" in (await join(host, status=1, GPUFLEET_TOKEN=None)).stderr
    assert "join token" in (await join(host, status=1, GPUFLEET_TOKEN=reader)).stderr
    await join(host, GPUFLEET_TOKEN=joiner)
    rows = [line.split()[:2] for line in (await run("token", "list")).stdout.splitlines()]
    assert ["join", "join"] in rows and ["rack-1", "join"] in rows
    await run("token", "revoke", "rack-1")
    assert "revoked" in (await join(host, status=1, GPUFLEET_TOKEN=joiner)).stderr
    assert "GPUFLEET_JOIN_TOKEN" in (await run("token", "revoke", "join", status=1)).stderr


@pytest.mark.parametrize("secret", ["5" * 31, " " * 40, "é" * 40])
async def test_a_join_token_that_could_be_guessed_or_not_be_sent_is_refused(services, secret):
    with pytest.raises(InvalidArgumentError, match="at least 32"):
        await services.inventory(join_token=secret)


async def test_an_inventory_of_another_authority_is_told_nothing(services, run, join, tmp_path):
    host = Host(services, "a")
    Authority(tmp_path / "other", timedelta(days=1))
    other = str(tmp_path / "other/keys/ca.crt")
    failed = await join(host, "--timeout", "0.1s", status=1, GPUFLEET_CA_CERT=other)
    assert "not from an authority that is trusted" in failed.stderr
    assert (await fleet(run), host.identity.has_joined) == ({}, False)


async def test_it_waits_for_an_inventory_that_is_not_up_yet(services, inventory, join, monkeypatch):
    host, loop, has_failed = Host(services, "a"), asyncio.get_running_loop(), asyncio.Event()
    monkeypatch.setattr(
        "gpufleet_cli.commands.join.remark", lambda _: loop.call_soon_threadsafe(has_failed.set)
    )
    await inventory.stop()
    joining = asyncio.create_task(join(host))
    await has_failed.wait()
    await services.inventory(inventory.address, tls=True, join_token=SECRET)
    assert (await joining).stdout == "Joined as a.\n"


async def test_an_observed_host_is_shown_and_not_handed_out(inventory, run, join, host):
    await join(host, "--observe-only")
    await inventory.when("a", online)
    assert "observe only" in (await run("fleet")).stdout
    assert not json.loads((await run("offer", "--gpu", "1", "-o", "json")).stdout).get("offers")
    for command in (["allocate"], ["allocate", "--host", "a"], ["run", "busybox"]):
        assert "only observed" in (await run(command[0], "--gpu", "1", *command[1:], status=1)).stderr
    await join(host)
    await inventory.when("a", online)
    await run("allocate", "--gpu", "1")
