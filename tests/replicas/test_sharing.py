"""Replicas in one process, on a real PostgreSQL."""

import asyncio
import contextlib

import grpc
import pytest
from cryptography import x509

from gpufleet.inventory.v1 import inventory_service_pb2 as api
from gpufleet.inventory.v1 import token_service_pb2 as tokens_api
from gpufleet.inventory.v1.token_service_pb2_grpc import TokenServiceStub
from gpufleet_inventory import app
from gpufleet_inventory.auth.authority import DEFAULT_LIFETIME, Authority
from gpufleet_inventory.store import database, journal, postgres
from gpufleet_inventory.store.transactions import Change, Transactions
from gpufleet_rpc import errors, tokens
from gpufleet_rpc.listening import Listen
from gpufleet_sim.nvidia import add_nvidia
from tests.support.allocations import add_host as add_host
from tests.support.allocations import allocate
from tests.support.events import Story
from tests.support.events import receiver as receiver
from tests.support.postgres import Postgres
from tests.support.replicas import NAMES, add_peers, evenly_shared, shows
from tests.support.services import ANY_PORT, info_of, refused
from tests.support.stores import open_store
from tests.support.waiting import eventually, patiently


async def is_accepted(inventory, secret):
    try:
        await inventory.stub.ListInstances(
            api.ListInstancesRequest(), metadata=[("authorization", f"Bearer {secret}")]
        )
    except grpc.aio.AioRpcError:
        return False
    return True


async def test_each_host_is_followed_once_and_any_replica_answers_for_all(services, inventory, other, db):
    peers = await add_peers(services, inventory, other)
    for each in (inventory, other):
        await shows(each, NAMES)
    assert [peer.calls.count("WatchInstanceInfo") for peer in peers] == [1] * len(NAMES)
    assert await inventory.instances() == await other.instances()
    assert await Story(inventory).events() == await Story(other).events()

    with db.counting_commits() as commits:
        before = commits()
        third = await services.inventory()
        await evenly_shared(db, 3)
        await other.stop()
        await inventory.stop()
        await evenly_shared(db, 1)
        await eventually(lambda: all(peer.calls.count("WatchInstanceInfo") > 1 for peer in peers))
        assert commits() == before
    for peer in peers:
        peer.report(info_of(driver="580.82.07"))
    await shows(third, NAMES, "580.82.07")


async def test_a_notification_brings_changes_to_another_replicas_watch(services, inventory, monkeypatch, db):
    other = await services.inventory()
    await evenly_shared(db, 2)
    monkeypatch.setattr("gpufleet_inventory.store.replica.HEARTBEAT_SECONDS", 1000)
    await asyncio.sleep(0.3)
    watch = other.stub.WatchInstances(api.WatchInstancesRequest(), timeout=60)
    await watch.read()
    added = await inventory.add("unix:/nowhere", "a", simulated=True)
    assert (await watch.read()).instances[0].id == added.id
    await inventory.remove("a")
    async with patiently(lambda: "The watch has sent no removal."):
        while not (step := await watch.read()).removed_ids:
            pass
    assert step.removed_ids == [added.id]


async def test_a_name_and_a_request_id_are_one_across_replicas(inventory, other):
    def add(each, number, **fields):
        return each.add(f"unix:/nowhere/{number}", f"n{number}", simulated=True, **fields)

    for number in range(10):
        raced = await asyncio.gather(add(inventory, number), add(other, number), return_exceptions=True)
        assert [each.code().name for each in raced if isinstance(each, Exception)] == ["ALREADY_EXISTS"]
    first, second = await asyncio.gather(*(add(each, 10, request_id="r") for each in (inventory, other)))
    assert first == second


async def test_one_request_sent_to_both_is_one_allocation(inventory, other, add_host):
    for name in "ab":
        await add_host(name, count=4)
    await shows(other, "ab")
    asking = (allocate(each, "1", request_id=f"r{n}") for n in range(8) for each in (inventory, other))
    made = await asyncio.gather(*asking)
    assert made[::2] == made[1::2]
    assert len({each.accelerator_ids[0] for each in made}) == 8


async def test_an_event_names_the_token_whichever_replica_was_asked(services, inventory, other, tree):
    tree.add_host("a")
    add_nvidia(tree, count=2)
    shim = await services.shim(tree, refresh=60)
    await inventory.add(f"unix:{shim.state_dir}/shim.sock", "a")
    for each in (inventory, other):
        await shows(each, "a")
        await allocate(each, "1")
    await eventually(lambda: Story(inventory).events("allocated"))
    assert [each.actor.token_name for each in await Story(other).events("allocated")] == ["admin", "admin"]


async def test_tokens_are_made_and_revoked_for_every_replica(inventory, other):
    async def is_refused(secret):
        return not await is_accepted(other, secret)

    stub, secret = TokenServiceStub(inventory.channel), tokens.new_secret()
    request = tokens_api.CreateTokenRequest(name="ci", role="ROLE_READ", secret_sha256=tokens.sha256(secret))
    await stub.CreateToken(request, metadata=inventory.admin)
    await eventually(lambda: is_accepted(other, secret))
    for name, old in (("ci", secret), ("admin", inventory.token)):
        await stub.RevokeToken(tokens_api.RevokeTokenRequest(name=name), metadata=inventory.admin)
        await eventually(lambda old=old: is_refused(old))
    assert await is_accepted(other, (inventory.state_dir / "admin.token").read_text().strip())


async def test_a_new_admin_token_reaches_every_replica_though_the_database_fails(inventory, other, db):
    with db.full():
        async with refused("UNAVAILABLE"):
            request = tokens_api.RevokeTokenRequest(name="admin")
            await TokenServiceStub(inventory.channel).RevokeToken(request, metadata=inventory.admin)
    await eventually(lambda: is_accepted(other, (inventory.state_dir / "admin.token").read_text().strip()))
    assert not await is_accepted(other, inventory.token)


async def test_one_replica_delivers_the_webhook_and_the_next_goes_on(services, db, receiver):
    replicas = [await services.inventory(webhook_url=receiver.url) for _ in range(2)]
    for name in "abcd":
        await evenly_shared(db, 2)
        await replicas[-1].add(f"unix:/nowhere/{name}", name, simulated=True)
        await eventually(lambda name=name: any(each["instance"] == name for each in receiver.taken))
        delivered = "SELECT DISTINCT value FROM counter WHERE name IN ('last_event', 'last_delivered_event')"
        await eventually(lambda delivered=delivered: len(db.execute(delivered)) == 1)
        await replicas.pop(0).stop()
        replicas.append(await services.inventory(webhook_url=receiver.url))
    assert [each["instance"] for each in receiver.taken if each["kind"] == "host_added"] == list("abcd")


async def test_a_replica_with_keys_of_its_own_is_refused(inventory, database_url, tmp_path):
    with pytest.raises(errors.UnavailableError, match="the same state folder"):
        async with app.running(app.Config(tmp_path / "elsewhere", Listen(ANY_PORT), database_url)):
            pass


def test_replicas_in_one_folder_each_keep_their_own_names(tmp_path):
    def names(authority):
        certificate = x509.load_pem_x509_certificate(authority.server_tls.certificate.read_bytes())
        named = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return {"a.example", "b.example"}.intersection(named.get_values_for_type(x509.DNSName))

    first, second = (Authority(tmp_path, DEFAULT_LIFETIME, [f"{name}.example"]) for name in "ab")
    shared = (tmp_path / "keys/server.pem").read_bytes()
    for each in (first, second):
        each.renew_own()
    assert (names(first), names(second)) == ({"a.example"}, {"b.example"})
    assert (tmp_path / "keys/server.pem").read_bytes() == shared


async def test_reads_outlast_the_database_and_the_rest_resumes_with_it(services):
    with contextlib.closing(await asyncio.to_thread(Postgres)) as server:
        inventory, peer = (
            await services.inventory(database_url=server.new_database()),
            await services.peer("watch"),
        )
        await inventory.add(peer.address, "a")
        await shows(inventory, "a")
        server.stop(crash=True)
        peer.report(info_of(driver="580.82.07"))
        async with refused("UNAVAILABLE", "database"):
            await inventory.remove("a")
        await shows(inventory, "a", "570.86.15")
        await asyncio.to_thread(server.start)
        await shows(inventory, "a", "580.82.07")
        await inventory.stop()


def test_a_server_that_does_not_answer_is_given_up(db, monkeypatch):
    with database.opened(db.location) as engine:
        store = Transactions(engine)
        monkeypatch.setattr(postgres, "ANSWER_SECONDS", 0.5)
        with pytest.raises(errors.UnavailableError, match="no answer"):
            store.run(lambda session: session.connection().exec_driver_sql("SELECT pg_sleep(20)"))
        monkeypatch.undo()
        assert store.run(journal.last).number == 0


async def test_a_session_that_is_stuck_with_the_lock_is_ended(inventory, db, monkeypatch):
    monkeypatch.setattr(postgres, "SILENCE_SECONDS", 2)
    with database.connected(db.location) as engine, engine.connect() as stuck:
        stuck.exec_driver_sql(f"SELECT pg_advisory_lock({postgres.Lock.WRITING}, 0)")
        assert (await inventory.add("unix:/nowhere", "a", simulated=True)).name == "a"
        stuck.invalidate()


async def test_one_that_is_further_behind_than_the_journal_writes_nothing(db, monkeypatch):
    monkeypatch.setattr(journal, "KEPT_CHANGES", 2)
    with database.opened(db.location) as engine:
        busy, behind = open_store(engine), open_store(engine)
        for _ in range(3):
            await busy.commit(Change())
        with pytest.raises(journal.SupersededError):
            async with behind.writing():
                pass
    assert behind.is_superseded.is_set()
    assert len(db.execute("SELECT * FROM journal")) == 2


async def test_one_whose_last_change_a_failover_has_lost_starts_anew(db):
    with database.opened(db.location) as engine:
        ahead = open_store(engine)
        await ahead.commit(Change())
        db.execute("DELETE FROM journal")
        await open_store(engine).commit(Change())
        with pytest.raises(journal.SupersededError):
            await ahead.catch_up()
