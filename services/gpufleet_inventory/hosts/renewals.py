"""Renews the inventory's certificates and the shims' before they expire."""

import asyncio
import copy
import time

from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, Instance
from gpufleet_inventory.auth.authority import Authority
from gpufleet_inventory.hosts.dialing import Dialer, Route
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_inventory.store.transactions import Change
from gpufleet_rpc import logs
from gpufleet_rpc.errors import GpufleetError

_LONGEST_PAUSE_SECONDS = 60.0
_AT_ONCE = 32

log = logs.logger("inventory")


class Renewals:
    """The background loop that renews certificates."""

    def __init__(self, store: StateStore, authority: Authority, dialer: Dialer) -> None:
        self._store = store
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
            own = (instance for instance in self._store.cache if self._store.replica.covers(instance.id))
            await asyncio.gather(*map(self._renew, filter(_is_due, own)))

    async def _renew(self, instance: Instance) -> None:
        try:
            async with self._slots, self._dialer.connect(Route.to(instance)) as shim:
                issued = self._authority.certify_shim(instance.certificate.public_key)
                await shim.renew_certificate(issued.pem)
            async with self._store.writing():
                now = copy.deepcopy(self._store.cache.by_id(instance.id))
                if now and now.certificate.name == issued.record.name:
                    now.certificate.CopyFrom(issued.record)
                    await self._store.commit(Change(updated=[now]))
        except GpufleetError as error:
            log.warning("a certificate could not be renewed", instance=instance.name, reason=str(error))


def _is_due(instance: Instance) -> bool:
    is_ready = instance.HasField("certificate") and instance.status == INSTANCE_STATUS_ONLINE
    return is_ready and instance.certificate.renew_time.ToNanoseconds() <= time.time_ns()
