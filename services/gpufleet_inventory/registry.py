"""Every change to the fleet: stored first, and then shown."""

import asyncio
import contextlib
import uuid

import tenacity
from google.protobuf.message import Message

from gpufleet.inventory.v1 import instance_pb2
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.inventory_service_pb2 import (
    AddInstanceRequest,
    AddInstanceResponse,
    RemoveInstanceRequest,
    RemoveInstanceResponse,
)
from gpufleet_inventory import naming, shims
from gpufleet_inventory.following import Followers
from gpufleet_inventory.observations import Observation, observed
from gpufleet_inventory.store import Change, Exchange, Store
from gpufleet_inventory.view import View
from gpufleet_rpc import errors, logs, request_ids
from gpufleet_rpc.addresses import Address, parse_address

CONNECTS_PER_SECOND = 1000
# Bounds the writes that a shim can cause by flooding.
_BATCH_PAUSE_SECONDS = 0.05
_HOSTNAME_SECONDS = 3.0

log = logs.logger("inventory")


class Registry:
    def __init__(self, store: Store) -> None:
        self.view = View(*store.load())
        self._store = store
        self._writing = asyncio.Lock()
        self._followers = Followers(self._observe)
        self._unstored: dict[str, Observation] = {}
        self._has_unstored = asyncio.Event()

    async def follow(self) -> None:
        """Follows every shim and stores what changes, until cancelled."""
        for position, instance in enumerate(self.view):
            self._followers.start(instance, delay=position / CONNECTS_PER_SECOND)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(errors.UnavailableError),
            wait=tenacity.wait_random_exponential(0.5, min=0.5, max=10),
        )
        try:
            while await self._has_unstored.wait():
                await retrying(self._store_observations)
                await asyncio.sleep(_BATCH_PAUSE_SECONDS)
        finally:
            await self._followers.stop_all()

    async def add(self, request: AddInstanceRequest) -> Message | bytes:
        address = parse_address(request.address)
        naming.check(request.name, "instance")
        naming.check(request.fleet, "fleet")
        hostname = "" if request.name else await _hostname(address)
        async with self._writing:
            if (earlier := await self._earlier_reply(request)) is not None:
                return earlier
            if self.view.is_taken(request.name):
                raise errors.AlreadyExistsError(
                    f"An instance named {request.name} already exists. Choose another name, or remove it."
                )
            if twin := self.view.at_address(str(address)):
                raise errors.AlreadyExistsError(f"The shim at {address} is already added, as {twin.name}.")
            instance = Instance(
                id=str(uuid.uuid4()),
                name=request.name or naming.choose(hostname, address, self.view.is_taken),
                revision=self.view.revision + 1,
                fleet=request.fleet or naming.DEFAULT_FLEET,
                status=instance_pb2.INSTANCE_STATUS_PENDING,
                address=str(address),
                simulated=request.simulated,
            )
            instance.create_time.GetCurrentTime()
            instance.status_time.CopyFrom(instance.create_time)
            reply = AddInstanceResponse(instance=instance)
            exchange = Exchange(request.request_id, request, reply)
            await self._commit(Change(instance.revision, added=[instance], exchange=exchange))
            self._followers.start(instance)
            log.info("instance added", instance=instance.name, address=instance.address)
            return reply

    async def remove(self, request: RemoveInstanceRequest) -> Message | bytes:
        async with self._writing:
            if (earlier := await self._earlier_reply(request)) is not None:
                return earlier
            instance = self.view.find(request.name)
            exchange = Exchange(request.request_id, request, RemoveInstanceResponse())
            await self._commit(Change(self.view.revision + 1, removed_id=instance.id, exchange=exchange))
            await self._followers.stop(instance.id)
            log.info("instance removed", instance=instance.name)
            return exchange.reply

    async def _earlier_reply(self, request: AddInstanceRequest | RemoveInstanceRequest) -> bytes | None:
        request_ids.check(request.request_id)
        if not request.request_id:
            return None
        return await asyncio.to_thread(self._store.earlier_reply, request.request_id, request)

    def _observe(self, instance_id: str, observation: Observation) -> None:
        earlier = self._unstored.get(instance_id)
        self._unstored[instance_id] = earlier.followed_by(observation) if earlier else observation
        self._has_unstored.set()

    async def _store_observations(self) -> None:
        """All that is waiting goes in one transaction, and what changes nothing in none."""
        async with self._writing:
            self._has_unstored.clear()
            batch = dict(self._unstored)
            changes: list[tuple[Instance, Instance]] = []
            for instance_id, observation in batch.items():
                if (before := self.view.by_id(instance_id)) and (
                    after := observed(before, observation)
                ) != before:
                    after.revision = self.view.revision + len(changes) + 1
                    changes.append((before, after))
            if changes:
                await self._commit(Change(changes[-1][1].revision, updated=[after for _, after in changes]))
            for instance_id, observation in batch.items():
                if self._unstored[instance_id] is observation:
                    del self._unstored[instance_id]
        for before, after in changes:
            _log_change(before, after)

    async def _commit(self, change: Change) -> None:
        try:
            await asyncio.to_thread(self._store.apply, change)
        except errors.UnavailableError as error:
            log.error("a change could not be stored", reason=str(error))
            raise
        self.view.advance(change.revision, [*change.added, *change.updated], change.removed_id)


async def _hostname(address: Address) -> str:
    with contextlib.suppress(errors.GpufleetError, TimeoutError):
        async with asyncio.timeout(_HOSTNAME_SECONDS), shims.connect(address) as shim:
            facts = await shim.poll()
            return facts.info.hostname if facts.info else ""
    return ""


def _log_change(before: Instance, after: Instance) -> None:
    if after.status == instance_pb2.INSTANCE_STATUS_UNREACHABLE:
        if before.status != after.status:
            log.warning("instance unreachable", instance=after.name, reason=after.status_message)
    elif not after.simulated:
        event = "instance changed" if before.status == after.status else "instance online"
        log.info(event, instance=after.name, driver=after.gpu_driver.version or None)
