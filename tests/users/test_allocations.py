"""Whose an allocation is, a user's limits, and who the events name."""

import asyncio
from datetime import timedelta

import pytest

from gpufleet import errors
from gpufleet.common.v1.user_pb2 import Requester, User
from gpufleet.inventory.v1.token_service_pb2 import ROLE_ADMIN
from gpufleet.shim.v1.workload_service_pb2 import ReleaseRequest
from gpufleet_inventory.hosts.shim_client import ShimClient
from gpufleet_sim.nvidia import add_nvidia
from tests.support.allocations import allocate
from tests.support.devices import take_out_cards
from tests.support.events import Story
from tests.support.services import refused
from tests.support.shims import Shim
from tests.support.users import Person, add_user
from tests.support.waiting import eventually


async def test_rights_come_from_the_token_and_an_admins_label_gives_none(add_host, admin, alice, bob, run):
    await add_host("a", count=4)
    hers, labelled = await alice.allocate("1", owner="bob"), await admin.allocate("2", owner="alice")
    assert [(one.owner, one.user) for one in (hers, labelled)] == [("alice", "alice"), ("alice", "")]
    with pytest.raises(errors.PermissionDeniedError, match="belongs to alice"):
        await bob.release(hers.id)
    with pytest.raises(errors.PermissionDeniedError, match="made by an admin"):
        await alice.release(labelled.id)
    assert (await alice.who_am_i()).holdings.gpu_count == 3
    await alice.release(hers.id)
    await alice.release(hers.id)
    removed = (await run("user", "rm", "alice")).stdout.splitlines()
    assert ("still holds" in removed[0], removed[2].split()) == (
        True,
        ["allocation", labelled.id, "a", "2", "-"],
    )
    assert [one.id for one in await bob.list_allocations()] == [labelled.id]


async def test_each_user_has_request_ids_of_their_own(add_host, admin, alice, bob):
    await add_host("a", count=4)
    made = [await one.allocate("1", owner="alice", request_id="job") for one in (alice, bob, admin) * 2]
    assert ([one.user for one in made[:3]], made[:3]) == (["alice", "bob", ""], made[3:])


async def test_a_refusal_at_the_limit_says_what_they_hold(inventory, add_host, admin):
    await add_host("a", count=8)
    alice = await add_user(inventory, "alice", max_gpus=3)
    held = await alice.allocate("2", request_id="first")
    for spec, total in (("2", 4), ("H100:6", 8)):
        with pytest.raises(errors.ResourceExhaustedError) as refusal:
            await alice.allocate(spec)
        assert str(refusal.value) == (
            f"alice may hold 3 GPUs at once, and this would make {total}. "
            f"alice holds the allocation {held.id} (2 GPUs on a)."
        )
    await alice.allocate("1")
    assert await alice.allocate("2", request_id="first") == held
    await admin.allocate("1", owner="alice")
    await alice.release(held.id)
    await alice.allocate("1")
    with pytest.raises(errors.ResourceExhaustedError, match="would make 4"):
        await alice.allocate("1")


async def test_the_limit_holds_under_a_burst(inventory, add_host, admin):
    for name in "abcd":
        await add_host(name, count=4)
    await admin.update_user_defaults(User(max_gpus=5), "max_gpus")
    people = [await add_user(inventory, name) for name in ("alice", "bob")]
    made = await asyncio.gather(
        *(allocate(inventory, "1", one.bearer) for one in people * 12), return_exceptions=True
    )
    assert sorted(one.owner for one in await admin.list_allocations()) == ["alice"] * 5 + ["bob"] * 5
    assert sum("may hold 5 GPUs" in str(one) for one in made) == 14


async def test_what_is_in_doubt_counts_and_its_repeat_does_not_pass_the_limit(
    inventory, add_host, monkeypatch
):
    monkeypatch.setattr("gpufleet_inventory.scheduling.shim_calls.RETRY_SECONDS", 0)
    await add_host("a", count=4)
    alice = await add_user(inventory, "alice", max_gpus=1)

    async def lost(*_):
        raise errors.DeadlineExceededError("silence")

    with monkeypatch.context() as patch:
        patch.setattr(
            "gpufleet_inventory.scheduling.assignments.Assignments.forget", lambda *_: asyncio.sleep(0)
        )
        patch.setattr(ShimClient, "call", lost)
        with pytest.raises(errors.DeadlineExceededError, match="request id first,"):
            await alice.allocate("1", request_id="first")
        with pytest.raises(errors.ResourceExhaustedError, match="would make 2"):
            await alice.allocate("1")

    async def is_forgotten():
        return not (await alice.who_am_i()).holdings.gpu_count

    await eventually(is_forgotten)
    await alice.allocate("1")
    with pytest.raises(errors.ResourceExhaustedError, match="would make 2"):
        await alice.allocate("1", request_id="first")


async def test_the_longest_hold_is_the_default_and_the_most(inventory, add_host, admin):
    await add_host("a", count=2)
    alice = await add_user(inventory, "alice", max_time=timedelta(hours=36))
    with pytest.raises(errors.FailedPreconditionError, match="at most 1d12h, and this asks for 2d"):
        await alice.allocate("1", lifetime=timedelta(days=2))
    held = await alice.allocate("1")
    assert held.expire_time.seconds - held.create_time.seconds == 36 * 3600
    await admin.update_user("alice", User(max_time=timedelta(seconds=0.3)), "max_time")
    brief = await alice.allocate("1")
    expired = await Story(inventory).until("expired")
    assert (expired.allocation_id, expired.actor.owner, expired.actor.token_name) == (brief.id, "alice", "")


async def test_the_shim_enforces_it_by_itself(services, tree):
    add_nvidia(tree, count=4)
    shim = await Shim(services, tree).restart()
    alice, bob = (Requester(user=User(name=name, max_time=timedelta(hours=1))) for name in ("alice", "bob"))
    planned = [use.accelerator_id for use in (await shim.usage()).accelerators[:1]]
    fields = {"requester": alice, "planned_accelerator_ids": planned}
    async with refused("RESOURCE_EXHAUSTED", "2 GPUs where 1 were planned"):
        await shim.allocate("many", "2", **fields)
    async with refused("FAILED_PRECONDITION", "at most 1h"):
        await shim.allocate("long", "1", lifetime=timedelta(hours=2), **fields)
    assert (await shim.allocate("hers", "1", owner="bob", **fields)).owner == "alice"
    await shim.restart()
    async with refused("PERMISSION_DENIED", "belongs to alice"):
        await shim.stub.Release(ReleaseRequest(allocation_id="hers", requester=bob))
    assert [one.user for one in (await shim.usage()).allocations] == ["alice"]


async def test_events_name_who_did_it_and_nobody_else(services, inventory, admin, alice, bob, tree):
    tree.add_host("a")
    add_nvidia(tree, count=3)
    shim = await Shim(services, tree).restart()
    await inventory.add(f"unix:{shim.running.state_dir}/shim.sock", "a")
    await inventory.when("a", lambda host: host.usage.accelerators)
    ops = Person(inventory, (await admin.create_token("ops", role=ROLE_ADMIN))[1])
    first, second = await alice.allocate("1"), await alice.allocate("1")
    with pytest.raises(errors.PermissionDeniedError):
        await bob.release(first.id)
    await ops.release(first.id)
    await asyncio.gather(admin.cordon("a", accelerator_id="0"), ops.cordon("a", accelerator_id="1"))
    await ops.uncordon("a", accelerator_id="1")
    # On the host itself, a moment after the same was asked through the inventory.
    await shim.cordon("1")
    await inventory.when("a", lambda host: host.usage.accelerators[1].cordon_reason)
    # The inventory learns of this only from a report after both have restarted.
    await inventory.stop()
    late = Requester(token_name="laptop", user=User(name="alice"))
    await shim.stub.Release(ReleaseRequest(allocation_id=second.id, requester=late))
    await shim.restart()
    await services.inventory(inventory.address)
    await eventually(lambda: _has_count(inventory, "released", 2))

    gpus = {gpu.hardware_id: gpu.index for gpu in (await inventory.get("a")).info.accelerators}
    told = await Story(inventory).events("allocated", "released", "cordoned", "uncordoned")
    holds = [
        (one.kind, one.actor.owner, one.actor.token_name, one.actor.user) for one in told if one.allocation_id
    ]
    assert holds == [
        *[("allocated", "alice", "alice", "alice")] * 2,
        ("released", "alice", "ops", ""),
        ("released", "alice", "laptop", "alice"),
    ]
    cordons = [
        (gpus[one.accelerators[0]], one.kind, one.actor.token_name) for one in told if not one.allocation_id
    ]
    assert sorted(cordons, key=lambda cordon: cordon[0]) == [
        (0, "cordoned", "admin"),
        (1, "cordoned", "ops"),
        (1, "uncordoned", "ops"),
        (1, "cordoned", ""),
    ]


async def _has_count(inventory, kind, count):
    return len(await Story(inventory).events(kind)) == count


async def test_accepting_a_loss_names_who_did(services, inventory, admin, tree):
    tree.add_host("a")
    add_nvidia(tree, count=2)
    shim = await services.shim(tree)
    await inventory.add(f"unix:{shim.state_dir}/shim.sock", "a")
    await inventory.when("a", lambda host: host.info.accelerators)
    take_out_cards(tree, leaving=1)
    await Story(inventory).until("gpu_lost")
    await admin.accept_instance_changes("a")
    assert (await Story(inventory).until("gpu_removed")).actor.token_name == "admin"
