"""A jump of months. The seeded test keeps to hours, as request ids are kept for only a week."""

import time
from datetime import datetime, timedelta
from types import SimpleNamespace

from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE
from gpufleet_rpc.addresses import parse_address
from tests.support.jobs import queue as queue
from tests.support.jobs import state
from tests.support.joining import join
from tests.support.ports import free_address

JUMP = timedelta(days=200)
TIME_AHEAD = SimpleNamespace(
    time=lambda: time.time() + JUMP.total_seconds(),
    time_ns=lambda: time.time_ns() + int(JUMP.total_seconds()) * 10**9,
)


class Ahead(datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime.now(tz) + JUMP


async def test_certificates_made_under_a_wrong_clock_lock_no_host_out(services, tree, monkeypatch):
    address = free_address()
    with monkeypatch.context() as wrong:
        wrong.setattr("gpufleet_inventory.auth.authority.datetime", Ahead)
        inventory = await services.inventory()
        await join(inventory, services.folder / "shim-root", address)
        await inventory.stop()
    await services.shim(tree, listen=parse_address(address), tls=True)
    inventory = await services.inventory()
    await inventory.when("a", lambda instance: instance.status == INSTANCE_STATUS_ONLINE)


async def test_a_host_that_turned_a_job_down_under_a_wrong_clock_is_soon_tried_again(queue, monkeypatch):
    await queue.host("a")
    with monkeypatch.context() as wrong:
        for module in ("jobs.draft", "jobs.queue", "scheduling.scheduler"):
            wrong.setattr(f"gpufleet_inventory.{module}.time", TIME_AHEAD)
        wrong.setattr("gpufleet_shim.jobs.ports.reserve_any", lambda: None)
        job_id = await queue.submit("true")
        await queue.when(job_id, "unavailable")
    assert state(await queue.ended(job_id)) == "succeeded"
