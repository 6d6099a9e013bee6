import pytest

from gpufleet.common.v1.usage_pb2 import Usage
from gpufleet.inventory.v1.event_service_pb2 import ListEventsRequest
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.events.service import Events
from gpufleet_inventory.hosts import reports
from gpufleet_inventory.hosts.observations import Facts, Observation
from gpufleet_inventory.store.transactions import Change
from gpufleet_rpc import lifecycle
from tests.support.services import info_of
from tests.support.waiting import eventually

HELD = Usage(allocations=[{"id": "alloc-1"}])


async def kinds_after(store, *usages):
    """All the reports arrive before one is stored."""
    await store.commit(Change(added=[Instance(id="id-1", name="one", info=info_of(driver="1"))]))
    waiting = reports.Reports(store)
    for usage in usages:
        waiting.observe("id-1", Observation(Facts(info_of(driver="1"), usage=usage)))
    waiting.observe("id-1", Observation(Facts(info_of(driver="2"), usage=Usage())))
    async with lifecycle.in_background(waiting.keep_storing()):
        await eventually(lambda: store.cache.find("one").gpu_driver.version == "2")
    page = await Events(store.cache, store.history).ListEvents(ListEventsRequest(), Principal())
    return [each.kind for each in page.events[::-1] if each.kind not in ("host_added", "driver_changed")]


@pytest.mark.parametrize(
    ("usage", "kinds"),
    [(HELD, ["allocated", "released"]), (Usage(cordon_reason="fans"), ["cordoned", "uncordoned"])],
)
async def test_what_is_undone_at_once_leaves_its_events(store, usage, kinds):
    assert await kinds_after(store, usage, Usage(), usage) == kinds * 2


async def test_a_host_that_floods_does_not_keep_others_out_of_a_full_batch(store, monkeypatch):
    monkeypatch.setattr(reports, "MAX_BATCH", 1)
    await store.commit(Change(added=[Instance(id=name, name=name) for name in ("loud", "b", "c")]))
    waiting, batches = reports.Reports(store), []

    async def note(change):
        batches.append([each.name for each in change.updated])

    store.on_change.append(note)
    for name, usage in [
        ("loud", Usage()),
        *[("loud", HELD), ("loud", Usage())] * 4,
        ("b", HELD),
        ("c", HELD),
    ]:
        waiting.observe(name, Observation(Facts(info_of(), usage=usage)))
    async with lifecycle.in_background(waiting.keep_storing()):
        await eventually(lambda: len(batches) >= 4)
    assert batches[:4] == [["loud"], ["b"], ["c"], ["loud"]]


async def test_a_flood_of_reports_is_cut_short(store, monkeypatch):
    monkeypatch.setattr(reports, "MAX_WAITING", 2)
    assert await kinds_after(store, *[HELD, Usage()] * 100) == ["allocated", "released"]
