"""A jump of months. The seeded test keeps to hours, as request ids are kept for only a week."""

from datetime import datetime, timedelta

from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE
from gpufleet_rpc.addresses import parse_address
from tests.support.joining import join
from tests.support.ports import free_address


class Ahead(datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime.now(tz) + timedelta(days=200)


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
