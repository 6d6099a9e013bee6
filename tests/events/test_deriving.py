"""Instances through a real store and database, with no host behind them."""

import copy
import time

import alembic.command
import alembic.config
import pytest
import sqlalchemy as sa

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.usage_pb2 import HOLDER_KIND_PROJECT, AcceleratorUsage, Holder, Usage
from gpufleet.common.v1.user_pb2 import Attribution
from gpufleet.inventory.v1 import event_service_pb2 as api
from gpufleet.inventory.v1.allocation_service_pb2 import Placement
from gpufleet.inventory.v1.assignment_pb2 import Assignment
from gpufleet.inventory.v1.fleet_service_pb2 import Fleet
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE as ONLINE
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_PENDING as PENDING
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_UNREACHABLE as UNREACHABLE
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.inventory_service_pb2 import RemoveInstanceRequest
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.events import flapping
from gpufleet_inventory.events.service import Events
from gpufleet_inventory.store import database, event_log, receipts
from gpufleet_inventory.store.event_kinds import Kind
from gpufleet_inventory.store.transactions import Change, Transactions
from tests.support.services import info_of
from tests.support.stores import open_store


def host(driver="570.1", *, status=ONLINE, name="one", **fields):
    return Instance(id="id-1", name=name, status=status, **{"info": info_of(driver=driver), **fields})


def holding(*accelerators, **fields):
    return host(info=InstanceInfo(accelerators=accelerators), **fields)


def amd(node, address, **fields):
    return Accelerator(id=f"/dev/dri/renderD{node}", vendor="amd", pci_address=address, **fields)


async def listed(store, **filters):
    return (
        await Events(store.cache, store.history).ListEvents(api.ListEventsRequest(**filters), Principal())
    ).events[::-1]


async def live_through(store, *states):
    """Returns every event but the host's arrival."""
    for state in map(copy.deepcopy, states):
        await store.commit(Change(updated=[state]) if store.cache.by_id(state.id) else Change(added=[state]))
    return [each for each in await listed(store) if each.kind != "host_added"]


@pytest.mark.parametrize("meanwhile", [host(None), host(info=None), host(status=PENDING)])
async def test_a_driver_is_remembered_through_a_spell_without_and_a_restart(store, meanwhile):
    assert not await live_through(
        store, host(info=None, status=PENDING), host(), meanwhile, host(), meanwhile
    )
    [event] = await live_through(store.restarted(), meanwhile, host("580.2"))
    assert (event.kind, event.from_value, event.to_value) == ("driver_changed", "570.1", "580.2")
    assert Transactions(store.engine).run(event_log.baselines) == {}


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([amd(128, "a"), amd(129, "b")], [amd(128, "b"), amd(129, "a")], []),
        ([amd(128, "a"), amd(129, "b")], [amd(128, "b")], [("gpu_lost", "a")]),
        ([amd(128, "a", hardware_id="x")], [amd(129, "b", hardware_id="x")], []),
        ([amd(128, "a", hardware_id="x")], [amd(128, "a")], []),
        (
            [amd(128, "a", hardware_id="x")],
            [amd(128, "a", hardware_id="y")],
            [("gpu_lost", "x"), ("gpu_added", "y")],
        ),
        (
            [amd(128, "a", hardware_id="x")],
            [amd(128 + n, "a", partition=n, hardware_id="y") for n in (0, 1)],
            [],
        ),
        ([], [amd(128, "a", partition=0)], [("gpu_added", "a#0")]),
        ([amd(128, "a")], [amd(128, "a"), Accelerator(id="MIG-1", parent_id="GPU-1")], []),
        (
            [Accelerator(id="gpu-0"), Accelerator(id="gpu-1")],
            [Accelerator(id="gpu-0")],
            [("gpu_lost", "gpu-1")],
        ),
    ],
)
async def test_cards_are_told_apart_by_what_outlasts_a_reboot(store, before, after, expected):
    events = await live_through(store, holding(*before), holding(*after))
    assert [(each.kind, *each.accelerators) for each in events] == expected


async def test_a_project_keeps_its_gpu_through_a_renumbering(store):
    def held(node):
        holder = Holder(kind=HOLDER_KIND_PROJECT, name="web", user="lab")
        use = AcceleratorUsage(accelerator_id=amd(node, "a").id, holders=[holder])
        return holding(amd(node, "a"), usage=Usage(accelerators=[use]))

    await live_through(store, holding(amd(128, "a")))
    taken = Attribution(kind=Kind.GPUS_TAKEN, subject="web", token_name="ci")
    await store.commit(Change(updated=[held(128)], attributions={"id-1": [taken]}))
    await live_through(store, held(129))
    events = await live_through(store, holding(amd(129, "a")))
    assert [(each.kind, each.project, each.actor.owner, each.actor.token_name) for each in events] == [
        ("gpus_taken", "web", "lab", "ci"),
        ("gpus_returned", "web", "lab", ""),
    ]


async def test_history_follows_a_renamed_host(store):
    await live_through(store, host(), host(name="two"))
    await store.commit(Change(added=[Instance(id="id-2", name="other")], removed_ids=["id-1"]))
    for name in ("one", "two", "id-1"):
        kinds = [each.kind for each in await listed(store, instance=name)]
        assert kinds == ["host_added", "host_renamed", "host_removed"]


async def test_flapping_stays_short_and_ends_on_the_truth(store, monkeypatch):
    await live_through(store, host("0"))
    now = store
    for number in range(1, 21):
        now = store.restarted() if number == 11 else now
        events = await live_through(now, host(str(number), status=UNREACHABLE if number % 2 else ONLINE))
        flaps = [each for each in events if each.kind != "driver_changed"]
        assert (len(flaps), flaps[-1].to_value) == (min(number, 5), "unreachable" if number % 2 else "online")
    assert (flaps[-1].flap_count, len(events) - len(flaps)) == (20, 20)

    monkeypatch.setattr(flapping, "QUIET_SECONDS", 0)
    later = await live_through(now, host("20", status=UNREACHABLE))
    assert (len(later), later[-1].flap_count) == (len(events) + 1, 0)


async def test_retention_is_bounded_by_count_and_age(store, monkeypatch):
    def rows():
        with store.engine.connect() as connection:
            return connection.exec_driver_sql("SELECT count(*) FROM event").scalar()

    monkeypatch.setattr(event_log, "MAX_EVENTS", 3)
    events = await live_through(store, *(host(str(number)) for number in range(6)))
    assert ([each.to_value for each in events], rows()) == (["3", "4", "5"], 3)
    cutoff = time.time_ns()
    monkeypatch.setattr(event_log, "_cutoff_ns", lambda: cutoff)
    assert (await listed(store), rows()) == ([], 3)
    assert (len(await live_through(store, host("6"))), rows()) == (1, 1)


async def test_a_slow_watcher_catches_up_and_is_told_of_a_gap(store, monkeypatch):
    async def watching(now, token):
        steps = Events(now.cache, now.history).WatchEvents(
            api.WatchEventsRequest(resume_token=token), Principal()
        )
        return steps, await anext(steps)

    slow, start = await watching(store, "")
    crowd = [Instance(id=f"id-{number}", name=f"host-{number}") for number in range(1100)]
    await store.commit(Change(added=crowd))
    seen = [each.sequence for _ in range(11) for each in (await anext(slow)).events]
    assert seen == list(range(1, 1101))

    request = api.ListEventsRequest(page_size=1000)
    first = await Events(store.cache, store.history).ListEvents(request, Principal())
    rest = await listed(store, page_token=first.next_page_token)
    assert [each.sequence for each in (*rest, *first.events[::-1])] == seen

    monkeypatch.setattr(event_log, "MAX_EVENTS", 1)
    await store.commit(Change(removed_ids=["id-0"]))
    resumed, hello = await watching(store.restarted(), start.resume_token)
    step = await anext(resumed)
    assert (hello.gap, step.gap, [each.kind for each in step.events]) == (False, True, ["host_removed"])
    assert (await watching(store, "abc.1"))[1].gap


async def test_a_database_of_the_first_schema_opens_whole(tmp_path):
    old, fleet, placed = host(revision=7), Fleet(name="lab"), Placement(name="p", allocation_id="alloc-1")
    config = alembic.config.Config()
    config.set_main_option("script_location", str(database._MIGRATIONS))
    engine = sa.create_engine(f"sqlite:///{tmp_path}/old.db")
    request = RemoveInstanceRequest(name="two", request_id="r")
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        alembic.command.upgrade(config, "0001")
        execute = connection.exec_driver_sql
        execute("INSERT INTO instance VALUES ('id-1', 'one', 7, ?)", (old.SerializeToString(),))
        execute(
            "INSERT INTO record VALUES (?, 'lab', ?)", (fleet.DESCRIPTOR.full_name, fleet.SerializeToString())
        )
        execute(
            "INSERT INTO record VALUES (?, 'p', ?)", (placed.DESCRIPTOR.full_name, placed.SerializeToString())
        )
        receipt = (request.DESCRIPTOR.full_name, request.SerializeToString(), b"reply")
        execute("INSERT INTO receipt VALUES ('r', ?, ?, ?, 0)", receipt)
        execute("UPDATE counter SET value = 7")
    engine.dispose()

    with database.opened(tmp_path / "old.db") as upgraded:
        store = open_store(upgraded)
        assert (list(store.cache), store.cache.revision, store.records(Fleet)) == ([old], 7, {"lab": fleet})
        assert Transactions(upgraded).earlier_replies([request]) == [b"reply"]
        stored = await store.run(lambda session: receipts.reply_about(session, "alloc-1"))
        assert Assignment.FromString(stored).name == "alloc-1"
        assert await listed(store, instance="one") == []
        assert [each.from_value for each in await live_through(store, host("580.2"))] == ["570.1"]
