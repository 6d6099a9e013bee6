"""Renews the inventory's certificates and the shims' before they expire."""

import asyncio
import copy
import time

from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, Instance
from gpufleet_inventory.authority import Authority
from gpufleet_inventory.dialing import Dialer, Route
from gpufleet_inventory.ledger import Ledger
from gpufleet_inventory.storage.store import Change
from gpufleet_rpc import logs
from gpufleet_rpc.errors import GpufleetError

_LONGEST_PAUSE_SECONDS = 60.0
_AT_ONCE = 32

log = logs.logger("inventory")


class Renewals:
    def __init__(self, ledger: Ledger, authority: Authority, dialer: Dialer) -> None:
        self._ledger = ledger
        self._authority = authority
        self._dialer = dialer
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def keep_up(self) -> None:
        while True:
            await asyncio.sleep(min(_LONGEST_PAUSE_SECONDS, self._authority.lifetime.total_seconds() / 10))
            try:
                await asyncio.to_thread(self._authority.renew_own)
            except (GpufleetError, OSError) as error:
                log.error("the inventory's certificates could not be renewed", reason=str(error))
            own = (each for each in self._ledger.view if self._ledger.replica.covers(each.id))
            await asyncio.gather(*map(self._renew, filter(_is_due, own)))

    async def _renew(self, instance: Instance) -> None:
        try:
            async with self._slots, self._dialer.connect(Route.to(instance)) as shim:
                issued = self._authority.certify_shim(instance.certificate.public_key)
                await shim.renew_certificate(issued.pem)
            async with self._ledger.writing():
                now = copy.deepcopy(self._ledger.view.by_id(instance.id))
                if now and now.certificate.name == issued.record.name:
                    now.certificate.CopyFrom(issued.record)
                    await self._ledger.commit(Change(updated=[now]))
        except GpufleetError as error:
            log.warning("a certificate could not be renewed", instance=instance.name, reason=str(error))


def _is_due(instance: Instance) -> bool:
    is_ready = instance.HasField("certificate") and instance.status == INSTANCE_STATUS_ONLINE
    return is_ready and instance.certificate.renew_time.ToNanoseconds() <= time.time_ns()
